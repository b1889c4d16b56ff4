import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ppdp.errors import ConfigError
from ppdp.placement import box_slices, whole_box
from ppdp.privacy import gaussian as gaussian_module
from ppdp.privacy.dropout import keep_mask
from ppdp.privacy.gaussian import gaussian, radius_from_words
from ppdp.privacy.keys import Key, Stream
from ppdp.privacy.sampling import poisson_sample

KEY = Key.public(7)


def test_the_stream_is_aes_256_in_counter_mode():
    # AES-256 of the zero block under the zero key.
    assert Stream(Key(bytes(32))).read(0, 16, "u1").tobytes().hex() == "dc95c078a2408989ad48a21492842087"
    whole = Stream(KEY).read(0, 600_000, "u1")
    assert np.array_equal(Stream(KEY).read(20_000, 280_000, "u1"), whole[320_000:])


def test_a_key_is_not_shown_or_serialised():
    assert KEY.secret.hex() not in repr(KEY)
    with pytest.raises(TypeError):
        copy.deepcopy(KEY)
    assert KEY.derive("ab", "c").secret != KEY.derive("a", "bc").secret
    assert Key.fresh().secret != Key.fresh().secret


def test_a_short_key_file_is_refused(tmp_path):
    (tmp_path / "key").write_bytes(b"x" * 31)
    with pytest.raises(ConfigError, match="32 bytes"):
        Key.from_file(tmp_path / "key")


@st.composite
def shapes_and_boxes(draw):
    shape = tuple(draw(st.lists(st.integers(1, 40), min_size=1, max_size=3)))
    return shape, tuple(tuple(sorted(draw(st.tuples(st.integers(0, n), st.integers(0, n))))) for n in shape)


@given(shapes_and_boxes(), st.sampled_from([1 << 12, 1 << 30]))
def test_any_slice_equals_that_slice_of_the_whole(shape_and_box, tail_words):
    shape, box = shape_and_box
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gaussian_module, "_TAIL_WORDS", tail_words)  # the larger sends a quarter down the tail path
        whole = gaussian(KEY, shape, whole_box(shape), 2.0)
        assert np.array_equal(gaussian(KEY, shape, box, 2.0), whole[box_slices(box)])


def test_the_values_are_independent_gaussians():
    values = gaussian(KEY, (2000, 1001), whole_box((2000, 1001)), 3.0).astype(np.float64) / 3
    flat = values.ravel()
    assert stats.kstest(flat, "norm").pvalue > 0.001
    assert stats.binomtest(int((abs(flat) > 4).sum()), flat.size, 2 * stats.norm.sf(4)).pvalue > 0.001
    for first, second in ((flat[1:], flat[:-1]), (flat[1:] ** 2, flat[:-1] ** 2), (values[1:], values[:-1])):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / np.sqrt(flat.size)


def test_the_tails_reach_past_eight_sigma(monkeypatch):
    assert radius_from_words(0, 0) > 9
    monkeypatch.setattr(Stream, "read", lambda self, block, count, dtype: np.zeros(count, dtype))
    assert gaussian(KEY, (8,), ((0, 8),), 1.0).max() > 9


def test_units_join_independently_at_the_sample_rate():
    draws, units, rate = 4000, 30, 0.2
    members = np.zeros((draws, units))
    for step in range(draws):
        members[step, poisson_sample(KEY.derive(step), units, rate)] = 1
    assert np.abs(members.mean(0) - rate).max() < 4 * np.sqrt(rate * (1 - rate) / draws)
    assert np.abs(np.triu(np.corrcoef(members.T), 1)).max() < 4.5 / np.sqrt(draws)
    assert members.sum(1).var() == pytest.approx(units * rate * (1 - rate), rel=0.1)


@given(st.integers(1, 10**14), st.integers(1, 300))
def test_a_sample_is_distinct_ids_however_large_the_data(units, batch):
    ids = poisson_sample(KEY, units, min(batch / units, 1))
    assert (np.diff(ids) > 0).all() and ((ids >= 0) & (ids < units)).all()
    assert abs(len(ids) - min(batch, units)) < 6 * np.sqrt(batch)


@given(st.integers(1, 9), st.integers(0, 5), st.integers(0, 2))
def test_a_rows_masks_ignore_its_batch_mates_padding_and_the_split_of_heads(length, padding, first_head):
    longer, alone, beside = length + padding, np.array([5]), np.array([9, 5])
    lengths = np.array([longer, length])
    own = keep_mask(KEY, alone, lengths[1:], (1, length, 7), 0.5, None)
    assert np.array_equal(keep_mask(KEY, beside, lengths, (2, longer, 7), 0.5, None)[1, :length], own[0])
    own = keep_mask(KEY, alone, lengths[1:], (1, 4, length, length), 0.5, 0)
    shared = keep_mask(KEY, beside, lengths, (2, 2, longer, longer), 0.5, first_head)
    assert np.array_equal(shared[1, :, :length, :length], own[0, first_head : first_head + 2])


def test_masks_have_the_rate_and_differ_between_units_rows_and_heads():
    keep = keep_mask(KEY, np.array([0, 1]), np.full(4, 64), (4, 2, 64, 64), 0.1, 0)
    assert keep.mean() == pytest.approx(0.9, abs=0.007)
    assert np.abs(np.triu(np.corrcoef(keep.reshape(8, -1)), 1)).max() < 4 / 64
