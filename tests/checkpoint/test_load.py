import itertools
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppdp.checkpoint import load, manifest, save
from ppdp.checkpoint.load import list_checkpoints, open_checkpoint
from ppdp.errors import CheckpointError
from ppdp.placement import box_slices
from tests.checkpoint.saving import commit, edit_manifest, flip_last_byte, save_checkpoint, slice_of, some_tensors

SHARD = "rank00001-00000.safetensors"
shapes = st.lists(st.integers(1, 5), max_size=3).map(tuple)


def boxes(shape):
    return st.tuples(*(st.tuples(st.integers(0, size), st.integers(0, size)).map(sorted).map(tuple) for size in shape))


def grid(data, shape):
    cuts = [sorted({0, size, *data.draw(st.lists(st.integers(0, size), max_size=2))}) for size in shape]
    return list(itertools.product(*map(itertools.pairwise, cuts)))


@given(shapes, st.integers(1, 3), st.sampled_from(["float32", "float64"]), st.data())
def test_any_box_reads_back_from_any_layout(tmp_path_factory, shape, ranks, dtype, data):
    run, tensor = tmp_path_factory.mktemp("run"), np.random.default_rng(0).normal(size=shape).astype(dtype)
    parts = grid(data, shape)
    save.begin(run, 1)
    for rank in range(ranks):
        save.write_shard(save.staging_folder(run, 1), rank, [slice_of("w", tensor, box) for box in parts[rank::ranks]])
    checkpoint = open_checkpoint(commit(run, 1, ranks, {"w": tensor}))
    np.testing.assert_array_equal(checkpoint.read("w"), tensor, strict=True)
    for box in data.draw(st.lists(boxes(shape), min_size=4, max_size=4)):
        np.testing.assert_array_equal(checkpoint.read("w", box), tensor[box_slices(box)], strict=True)


@given(shapes, st.data())
def test_the_tiling_check_agrees_with_counting(shape, data):
    whole = grid(data, shape)
    for parts in (whole, whole[1:], [*whole, data.draw(boxes(shape))], [*whole[1:], data.draw(boxes(shape))]):
        counts = np.zeros(shape, int)
        for box in parts:
            counts[box_slices(box)] += 1
        assert manifest.tiles(shape, parts) == (counts == 1).all()


def test_a_read_opens_only_the_slices_that_it_needs(tmp_path, monkeypatch):
    checkpoint = open_checkpoint(save_checkpoint(tmp_path, 0, ranks=3))
    opened, real = [], load.safe_open
    monkeypatch.setattr(load, "safe_open", lambda path, kind: opened.append(path.name) or real(path, kind))
    np.testing.assert_array_equal(checkpoint.read("w", ((1, 5), (2, 4))), some_tensors()["w"][1:5, 2:4])
    assert opened == [SHARD]


@pytest.mark.parametrize(("name", "box"), [("v", None), ("w", ((0, 8), (0, 6))), ("w", ((0, 7),))])
def test_a_read_of_what_is_not_there_is_refused(tmp_path, name, box):
    with pytest.raises(CheckpointError, match="same model"):
        open_checkpoint(save_checkpoint(tmp_path, 0)).read(name, box)


def test_the_state_reads_back_with_infinity_as_text(tmp_path):
    save_checkpoint(tmp_path, 4, settings={"名": (1e-5, np.float32(0.5)), "by_number": {10: 1, 9: 2}})
    settings = {"名": [1e-5, 0.5], "by_number": {"10": 1, "9": 2}}
    assert open_checkpoint(tmp_path).state == manifest.RunState(4, {}, settings, {"steps": 10}, {"epsilon": "inf"})


def signed(edit):
    return lambda folder: edit_manifest(folder, edit)


def tensor(**changes):
    return signed(lambda content: content["tensors"]["w"].update(changes))


def listed(name):
    return signed(lambda content: content["files"].update({name: content["files"][SHARD]}))


def lower_epsilon(folder):
    edit_manifest(folder, lambda content: content["state"]["privacy"].update(epsilon=1), sign=False)


DAMAGE = [
    (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing"),
    (lambda folder: os.truncate(folder / SHARD, 100), f"{SHARD} is truncated"),
    (lambda folder: flip_last_byte(folder / SHARD), f"{SHARD} was altered"),
    (lambda folder: flip_last_byte(folder / "tokenizer.json"), "tokenizer.json was altered"),
    (lambda folder: ((folder / SHARD).unlink(), os.mkfifo(folder / SHARD)), f"{SHARD} is missing"),
    (lambda folder: (folder / "manifest.json").unlink(), "manifest.json cannot be read (it is missing"),
    (lambda folder: os.truncate(folder / "manifest.json", 100), "not valid JSON"),
    (lambda folder: os.truncate(folder / "manifest.json", 1 << 30), "over 256 MiB"),
    (lambda folder: (folder / "manifest.json").write_text("[" * 10**6), "nests deeper"),
    (lambda folder: (folder / "manifest.json").write_text("{}"), "not that of a ppdp checkpoint"),
    (lower_epsilon, "manifest.json was altered"),
    (signed(lambda content: content.update(format_version=3)), "format version 3"),
    (signed(lambda content: content.pop("state")), "'state'"),
    (listed(f"../step_1/{SHARD}"), "should match pattern"),
    (listed(f"/{SHARD}"), "should match pattern"),
    (tensor(shape=[7, 7]), "exactly once"),
    (tensor(shape=[1] * 64), "at most 5"),
    (tensor(slices=[{"file": "unlisted", "box": [[0, 7], [0, 6]]}]), "listed file"),
    (tensor(shape=[10**12], slices=[{"file": SHARD, "box": [[0, 10**12]]}]), "wrong shape"),
    (tensor(slices=[{"file": "tokenizer.json", "box": [[0, 7], [0, 6]]}]), "tokenizer.json does not hold"),
]


@pytest.mark.parametrize(("damage", "cause"), DAMAGE, ids=[cause for _, cause in DAMAGE])
def test_damage_is_refused_by_name_with_the_last_good_checkpoint(tmp_path, damage, cause):
    good, also_damaged, damaged = (save_checkpoint(tmp_path, step) for step in (1, 2, 3))
    flip_last_byte(also_damaged / SHARD)
    damage(damaged)
    with pytest.raises(CheckpointError) as refusal:
        open_checkpoint(damaged)
    assert cause in str(refusal.value) and f"last good checkpoint is {good}:" in str(refusal.value)


def test_a_run_does_not_fall_back_to_an_older_checkpoint_in_silence(tmp_path):
    save_checkpoint(tmp_path, 1)
    flip_last_byte(save_checkpoint(tmp_path, 2) / SHARD)
    with pytest.raises(CheckpointError, match=r"step_2.*altered"):
        open_checkpoint(tmp_path)
    assert open_checkpoint(tmp_path, verify=False).state.step == 2


def test_a_save_under_way_is_ignored_and_a_lost_manifest_is_named(tmp_path):
    complete = save_checkpoint(tmp_path, 1)
    shutil.copytree(complete, save.staging_folder(tmp_path, 3))
    (tmp_path / "step_4").mkdir()
    (tmp_path / "step_4/config.json").touch()  # a merged model
    assert list_checkpoints(tmp_path) == [complete] and open_checkpoint(tmp_path).path == complete
    (save_checkpoint(tmp_path, 2) / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match=r"step_2: manifest.json.*last good checkpoint is .*step_1"):
        open_checkpoint(tmp_path)


def test_a_renamed_copy_with_a_reformatted_manifest_opens(tmp_path):
    copy = shutil.copytree(save_checkpoint(tmp_path, 1), tmp_path / "best model")
    text = (copy / "manifest.json").read_text().replace(", ", ",\r\n")
    (copy / "manifest.json").write_text(text, encoding="utf-8-sig")
    assert open_checkpoint(copy).state.step == 1


def test_a_folder_without_checkpoints_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="no complete checkpoint"):
        open_checkpoint(tmp_path)
    with pytest.raises(CheckpointError, match="does not exist"):
        open_checkpoint(tmp_path / "absent")
