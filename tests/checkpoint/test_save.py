import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from ppdp.checkpoint import save
from ppdp.checkpoint.load import is_good, list_checkpoints, open_checkpoint
from ppdp.errors import CheckpointError
from tests.checkpoint.saving import commit, flip_last_byte, save_checkpoint, slice_of, snapshot, some_tensors


def steps(run):
    return [path.name for path in list_checkpoints(run)]


def test_a_checkpoint_holds_each_element_once_and_nothing_else(tmp_path):
    folder = save_checkpoint(tmp_path, 3, ranks=4)  # the fourth rank holds only padding
    shards = [f"rank0000{rank}-00000.safetensors" for rank in range(3)]
    assert sorted(snapshot(folder)) == ["manifest.json", *shards, "tokenizer.json", "tokenizer_config.json"]
    assert list(tmp_path.iterdir()) == [folder]
    joined = np.concatenate([load_file(folder / shard)["w"] for shard in shards], axis=1)
    np.testing.assert_array_equal(joined, some_tensors(3)["w"])


def test_a_shard_is_written_before_all_its_slices_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "SHARD_FILE_BYTES", 100)
    save.begin(tmp_path, 1)
    staging, seen = save.staging_folder(tmp_path, 1), []

    def read():
        seen.append(len(list(staging.iterdir())))
        return np.ones(10, "float32")

    save.write_shard(staging, 0, [save.Slice(f"t{n}", ((0, 10),), read) for n in range(6)])
    assert seen == [0, 0, 0, 1, 1, 2]


@pytest.mark.parametrize("ranges", [[(0, 2), (3, 4)], [(0, 3), (2, 4)], [(0, 2), (0, 2)], [(0, 4), (0, 4)], []])
def test_a_gap_or_an_overlap_is_not_committed(tmp_path, ranges):
    tensor = np.ones(4, "float32")
    save.begin(tmp_path, 1)
    save.write_shard(save.staging_folder(tmp_path, 1), 0, [slice_of("w", tensor, (part,)) for part in ranges])
    with pytest.raises(CheckpointError, match=r"'w'.*exactly once"):
        commit(tmp_path, 1, 1, {"w": tensor})
    assert not list(tmp_path.iterdir())


def test_a_rank_that_wrote_elsewhere_is_named(tmp_path):
    save.begin(tmp_path, 1)
    save.write_shard(save.staging_folder(tmp_path, 1), 0, [])
    with pytest.raises(CheckpointError, match=r"Rank 1.*share"):
        commit(tmp_path, 1, 2, {})


@pytest.mark.parametrize("values", [np.ones(3, "float32"), np.ones(4, "uint16")])
def test_padding_or_raw_bfloat16_is_not_saved(tmp_path, values):
    with pytest.raises(ValueError, match="w gave"):
        save.write_shard(tmp_path, 0, [save.Slice("w", ((0, 4),), lambda: values)])


def test_a_good_checkpoint_is_never_overwritten(tmp_path):
    save_checkpoint(tmp_path, 1)
    before = snapshot(tmp_path)
    with pytest.raises(CheckpointError, match="never overwritten"):
        save_checkpoint(tmp_path, 1, some_tensors(9))
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("damage", "name"), [(Path.unlink, "manifest.json"), (flip_last_byte, "tokenizer.json")])
def test_an_unusable_folder_is_set_aside_when_its_step_is_saved(tmp_path, damage, name):
    save_checkpoint(tmp_path, 5)
    for number in (1, 2):
        damage(tmp_path / "step_5" / name)
        before = snapshot(tmp_path / "step_5")
        assert is_good(save_checkpoint(tmp_path, 5))
        assert snapshot(tmp_path / f"step_5.unusable-{number}") == before
    assert steps(tmp_path) == ["step_5"]


def test_everything_is_synced_before_the_rename_and_the_run_folder_after(tmp_path, monkeypatch):
    events, fsync, rename = [], os.fsync, Path.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(Path, "rename", lambda *paths: (events.append("rename"), rename(*paths)))
    folder = save_checkpoint(tmp_path, 1)
    assert events[-3:] == [folder.stat().st_ino, "rename", tmp_path.stat().st_ino]
    assert {path.stat().st_ino for path in folder.iterdir()} <= set(events[:-3])


class Killed(BaseException):
    pass


def fail_from_call(patch, number, error, names):
    """From the given call on, these file operations fail, so that no clean-up can hide what a kill would leave."""
    calls = itertools.count()

    def failing(real):
        def operation(*args, **options):
            if next(calls) >= number:
                raise error
            return real(*args, **options)

        return operation

    for name in names:
        patch.setattr(os, name, failing(getattr(os, name)))


def test_a_full_disk_at_any_point_is_one_message_and_loses_nothing(tmp_path, monkeypatch):
    before = snapshot(save_checkpoint(tmp_path, 1))
    for number in itertools.count():
        shutil.rmtree(tmp_path / "step_2", ignore_errors=True)
        with monkeypatch.context() as patch:
            fail_from_call(patch, number, OSError(errno.ENOSPC, "No space left"), ["fsync", "mkdir", "rename"])
            try:
                save_checkpoint(tmp_path, 2)
                break
            except CheckpointError as error:
                assert "step_2: the disk is full" in str(error)
        assert snapshot(tmp_path / "step_1") == before
        assert all(map(is_good, list_checkpoints(tmp_path)))
    assert number >= 9


def test_a_kill_at_any_point_of_saving_and_pruning_leaves_only_good_checkpoints(tmp_path, monkeypatch):
    for number in itertools.count():
        run = tmp_path / str(number)
        save_checkpoint(run, 1)
        with monkeypatch.context() as patch:
            fail_from_call(patch, number, Killed(), ["fsync", "mkdir", "rename", "unlink", "rmdir"])
            try:
                save_checkpoint(run, 2)
                save.prune(run, 1)
                break
            except Killed:
                pass
        assert steps(run) and all(map(is_good, run.glob("step_*")))
        save_checkpoint(run, 3)
        save.prune(run, 1)
        assert [path.name for path in run.iterdir()] == ["step_3"]
    assert number >= 20


def test_pruning_keeps_the_newest_by_number(tmp_path):
    for step in (2, 9, 10, 100):
        save_checkpoint(tmp_path, step)
    save.prune(tmp_path, 2)
    assert steps(tmp_path) == ["step_10", "step_100"]
    assert open_checkpoint(tmp_path).state.step == 100


def test_pruning_keeps_the_last_good_checkpoint(tmp_path):
    folders = [save_checkpoint(tmp_path, step) for step in (1, 2, 3)]
    flip_last_byte(folders[2] / "rank00000-00000.safetensors")
    save.prune(tmp_path, 1)
    assert steps(tmp_path) == ["step_2", "step_3"]


def test_pruning_a_linked_checkpoint_leaves_its_target(tmp_path):
    kept = save_checkpoint(tmp_path / "archive", 1)
    save_checkpoint(tmp_path / "run", 2)
    (tmp_path / "run/step_1").symlink_to(kept)
    save.prune(tmp_path / "run", 1)
    assert steps(tmp_path / "run") == ["step_2"] and is_good(kept)
