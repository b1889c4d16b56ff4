"""Fills a new or empty folder so that it ends up complete, or as it was."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ppdp.errors import CheckpointError
from ppdp.files import locked, make_folder, sync, writing

_DRAFT = ".ppdp-partial"
_LOCK = ".lock"


def require_unused(out: Path) -> None:
    with writing(out):
        if os.path.lexists(out) and (not out.is_dir() or {path.name for path in out.iterdir()} - {_DRAFT}):
            raise CheckpointError(f"{out} exists and is not an empty folder. Nothing is overwritten: choose a new one.")


@contextmanager
def new_folder(out: Path, last: str) -> Iterator[Path]:
    """Yields a hidden folder whose files then become `out`'s. `last` names the file that readers look for first."""
    require_unused(out)
    with writing(out):
        # An existing folder may be a mount point or a shell's working folder, so it is filled, not replaced.
        in_place = out.exists()
        hidden = out / _DRAFT if in_place else out.with_name(f".{out.name}{_DRAFT}")
        make_folder(hidden)
        with locked(hidden / _LOCK, f"Another command is writing {out}. Wait for it, or choose a new one."):
            draft = hidden / "files"
            try:
                shutil.rmtree(draft, ignore_errors=True)  # what a killed command left
                draft.mkdir()
                yield draft
                for path in [*draft.iterdir(), draft]:
                    sync(path)
                require_unused(out)
                if in_place:
                    _move_files(draft, out, last)
                else:
                    draft.rename(out)
                sync(out if in_place else out.parent)
            finally:
                shutil.rmtree(hidden, ignore_errors=True)


def _move_files(draft: Path, out: Path, last: str) -> None:
    moved = []
    try:
        for path in sorted(draft.iterdir(), key=lambda path: path.name == last):
            moved.append(path.rename(out / path.name))
    except BaseException:
        for path in moved:
            path.rename(draft / path.name)
        raise
