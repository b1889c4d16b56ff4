import numpy as np
import pytest

from ppdp.errors import DataError
from tests.data.helpers import END, build, rows

DOCUMENTS = [[[1, 2], [3]], [[4, 5, END]], [[6], [7], [8]]]
EXPECTED = [[1, 2, 3, END], [4, 5, END], [6, 7, 8, END]]


def tokens(path, *overrides):
    return [row.tokens.tolist() for row in rows(build(path, *overrides))]


def save_arrays(folder, ids=(1, 2, 3, 4, 5, END, 6, 7, 8), **index):
    np.save(folder / "corpus_ids.npy", np.array(ids))
    np.savez_compressed(folder / "corpus_idx.npz", **{"lens": [2, 1, 3, 1, 1, 1], "docs": [0, 2, 3, 6], **index})
    return folder / "corpus"


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_paddlenlp_indexed_files_give_whole_documents(tmp_path, dtype):
    from paddlenlp.data.indexed_dataset import MMapIndexedDatasetBuilder

    builder = MMapIndexedDatasetBuilder(str(tmp_path / "corpus.bin"), dtype)
    for document in DOCUMENTS:
        for sentence in document:
            builder.add_item(sentence)
        builder.end_document()
    builder.finalize(str(tmp_path / "corpus.idx"))
    for name in ("corpus", "corpus.bin", "corpus.idx"):
        assert tokens(tmp_path / name) == EXPECTED
    for name in ("corpus.bin", "corpus.idx"):
        whole = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(whole[:-2])
        with pytest.raises(DataError, match="damaged"):
            tokens(tmp_path / "corpus")
        (tmp_path / name).write_bytes(whole)


def test_arrays_give_whole_documents(tmp_path):
    assert tokens(save_arrays(tmp_path)) == tokens(tmp_path / "corpus_ids.npy") == EXPECTED
    np.savez(tmp_path / "corpus_idx.npz", lens=[3, 3, 3])
    assert tokens(tmp_path / "corpus") == EXPECTED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lens": np.array([2, 1, 3, 1, 1, 1], object)}, "damaged"),
        ({"lens": [4, -1, 3, 1, 1, 1]}, "damaged"),
        ({"docs": [0, 3, 2, 6]}, "damaged"),
        ({"docs": [0, 2, 3]}, "damaged"),
        ({"lens": [10**12, 1, 3, 1, 1, 1]}, "document 1: .*limit"),
        ({"ids": [1, 2, 3, 4, 5, 257, 6, 7, 8]}, "document 2: .*vocabulary"),
        ({"ids": [1, 2, 3, 4, 5, 6, 6, 7, -1]}, "document 3: .*vocabulary"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, change, message):
    with pytest.raises(DataError, match=message):
        tokens(save_arrays(tmp_path, **change))


def test_token_ids_have_no_users_and_need_both_files(tmp_path):
    with pytest.raises(DataError, match="only token ids"):
        tokens(save_arrays(tmp_path), "privacy.unit=user")
    (tmp_path / "corpus_idx.npz").unlink()
    with pytest.raises(DataError, match=r"corpus_idx\.npz is missing"):
        tokens(tmp_path / "corpus")
