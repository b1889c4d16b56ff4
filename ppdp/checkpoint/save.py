"""Saves a checkpoint in a hidden folder, which one rename makes complete.

Rank 0 calls `begin`, every rank `write_shard`, and rank 0 `commit`, with a barrier between each two.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from ppdp.checkpoint.load import DTYPES, is_good, last_good_checkpoint, list_checkpoints
from ppdp.checkpoint.manifest import MANIFEST, Base, Manifest, RunState, Seal, encode_manifest
from ppdp.errors import CheckpointError
from ppdp.files import first_problem, make_folder, read_json, sync, write_synced, writing
from ppdp.placement import Box, box_shape

SHARD_FILE_BYTES = 32 << 20
"""A rank gathers this much for one file, or one slice where that is larger. Serialising it triples that."""
NEEDED = "needed-by-a-later-run"
"""In a checkpoint's folder, it keeps `prune` away."""
_SAVING = ".saving_"
_REMOVING = ".removing_"


@dataclass(frozen=True)
class Slice:
    """A box of one tensor, read only when it is written."""

    name: str
    box: Box
    read: Callable[[], np.ndarray]


def staging_folder(run: Path, step: int) -> Path:
    return run / f"{_SAVING}step_{step}"


def begin(run: Path, step: int) -> None:
    clear_leftovers(run)
    with writing(run / f"step_{step}"):
        make_folder(run)
        staging_folder(run, step).mkdir()


def clear_leftovers(run: Path, *patterns: str) -> None:
    """Removes what an interrupted save or prune left, and what `patterns` match. The caller holds the run's lock."""
    with writing(run):
        for pattern in (f"{_SAVING}step_*", f"{_REMOVING}step_*", *patterns):
            for leftover in list(run.glob(pattern)):
                _delete(leftover)


def write_shard(staging: Path, rank: int, slices: Iterable[Slice]) -> None:
    """Writes one rank's slices, and a receipt for `commit`. A rank that owns nothing calls it too."""
    receipt: dict[str, Any] = {"files": {}, "slices": []}
    with writing(staging.with_name(staging.name.removeprefix(_SAVING))):
        try:
            for number, (boxes, tensors) in enumerate(_file_contents(slices)):
                file = f"rank{rank:05d}-{number:05d}.safetensors"
                receipt["files"][file] = _write_file(staging / file, safetensors.numpy.save(tensors))
                receipt["slices"] += [(name, file, box) for name, box in boxes.items()]
            write_synced(_receipt_path(staging, rank), json.dumps(receipt, default=int).encode())
        except OSError:
            # Give the space back: the run still has its privacy record to write.
            for path in staging.glob(f"rank{rank:05d}[-.]*"):
                path.unlink(missing_ok=True)
            raise


def commit(
    run: Path,
    step: int,
    *,
    ranks: int,
    shapes: Mapping[str, tuple[int, ...]],
    state: RunState,
    tokenizer_files: Mapping[str, bytes],
    seal: Callable[[str], Seal] | None = None,
    base: Base | None = None,
) -> Path:
    """Checks that each element was written exactly once, then completes the checkpoint. `seal` gets its fingerprint."""
    staging, final = staging_folder(run, step), run / f"step_{step}"
    try:
        with writing(final):
            files, tensors = _collect_receipts(staging, ranks, shapes)
            files |= {name: _write_file(staging / name, content) for name, content in tokenizer_files.items()}
            try:
                manifest = Manifest.model_validate({"state": state, "files": files, "tensors": tensors, "base": base})
            except ValidationError as error:
                raise CheckpointError(f"{final} was not saved: {first_problem(error)}.") from None
            manifest.seal = seal(manifest.fingerprint()) if seal else None
            write_synced(staging / MANIFEST, encode_manifest(manifest))
            sync(staging)
            _make_way(final)
            staging.rename(final)
            sync(run)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return final


def prune(run: Path, keep: int, *spare: Path | None) -> None:
    """Removes all but the newest `keep` checkpoints. The newest one that passes its checksums stays, and `spare`."""
    old = list_checkpoints(run)[: -max(keep, 1)]
    good = last_good_checkpoint(run) if old else None
    if good is None:
        return
    with writing(run):
        for path in old:
            if path not in (good, *spare) and not (path / NEEDED).exists():
                # Renamed first, so that a half-removed folder never bears a step's name.
                doomed = run / f"{_REMOVING}{path.name}"
                _delete(doomed)
                path.rename(doomed)
                sync(run)
                _delete(doomed)


def _file_contents(slices: Iterable[Slice]) -> Iterator[tuple[dict[str, Box], dict[str, np.ndarray]]]:
    """Groups slices into files. A file's keys are the plain names, so it takes one slice of a tensor."""
    boxes: dict[str, Box] = {}
    tensors: dict[str, np.ndarray] = {}
    size = 0
    for part in slices:
        if 0 in box_shape(part.box):
            continue
        values = np.asarray(part.read(), order="C")
        if values.shape != box_shape(part.box) or values.dtype not in DTYPES.values():
            raise ValueError(f"{part.name} gave {values.dtype} {values.shape} for the floats of {part.box}")
        if tensors and (part.name in tensors or size + values.nbytes > SHARD_FILE_BYTES):
            yield boxes, tensors
            boxes.clear()
            tensors.clear()
            size = 0
        boxes[part.name], tensors[part.name] = part.box, values
        size += values.nbytes
    if tensors:
        yield boxes, tensors


def _write_file(path: Path, content: bytes) -> dict[str, Any]:
    write_synced(path, content)
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def _receipt_path(staging: Path, rank: int) -> Path:
    return staging / f"rank{rank:05d}.receipt.json"


def _collect_receipts(
    staging: Path, ranks: int, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    files: dict[str, Any] = {}
    tensors: dict[str, Any] = {name: {"shape": shape, "slices": []} for name, shape in shapes.items()}
    for rank in range(ranks):
        receipt = read_json(_receipt_path(staging, rank))
        if receipt is None:
            raise CheckpointError(
                f"Rank {rank}'s part of the checkpoint is not in {staging.parent}. "
                "On several hosts, train.output_dir must be one folder that they all share."
            )
        files |= receipt["files"]
        for name, file, box in receipt["slices"]:
            if name not in tensors:
                raise CheckpointError(f"The checkpoint was not saved: rank {rank} wrote an unknown tensor, {name}.")
            tensors[name]["slices"].append({"file": file, "box": box})
        _receipt_path(staging, rank).unlink()
    return files, tensors


def _make_way(final: Path) -> None:
    """A good checkpoint keeps its name. Anything else under it is set aside, not deleted."""
    if not os.path.lexists(final):
        return
    if is_good(final):
        raise CheckpointError(f"{final} already exists and is never overwritten. Choose a new train.output_dir.")
    set_aside(final)


def set_aside(step_folder: Path) -> None:
    names = (step_folder.with_name(f"{step_folder.name}.unusable-{number}") for number in itertools.count(1))
    with writing(step_folder):
        step_folder.rename(next(name for name in names if not os.path.lexists(name)))


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
