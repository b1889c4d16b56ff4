"""Finds where a run continues from, and what was attempted before it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppdp.checkpoint.files import read_json
from ppdp.checkpoint.load import Checkpoint, find_checkpoint, last_good_checkpoint, list_checkpoints, open_checkpoint
from ppdp.checkpoint.manifest import MANIFEST
from ppdp.checkpoint.save import set_aside
from ppdp.checkpoint.spent import Spent, parse_spent
from ppdp.config import Config, load_config
from ppdp.errors import CheckpointError
from ppdp.training.changes import result_settings
from ppdp.training.ledger import Ledger
from ppdp.training.privacy_record import LEDGER_FILE, PRIVACY_FILE
from ppdp.training.run_folder import CONFIG_FILE, RunFolder


@dataclass(frozen=True)
class History:
    """What a run must agree with: its checkpoint, or steps that were taken and never saved."""

    folder: Path
    settings: dict[str, Any]
    spent: Spent
    attempts: int
    """Steps begun in `folder`, lost ones too."""


def find_start(config: Config, run: RunFolder) -> Checkpoint | None:
    """The checkpoint to continue from, checked whole; None for a run that begins at step 0."""
    own, wanted = list_checkpoints(run.path), config.train.resume_from
    if wanted is None:
        return open_checkpoint(run.path) if own else None
    named = find_checkpoint(Path(wanted).expanduser())
    if named and any(_same(named, path) for path in own):
        good = last_good_checkpoint(run.path)
        if good and _same(named, good):
            return Checkpoint(good, verify=False)
    stored = run.path / CONFIG_FILE
    if stored.exists() and load_config(stored).train.resume_from == wanted:  # the same command again
        return open_checkpoint(run.path if own else wanted)
    origin = open_checkpoint(wanted)
    if own or _attempts(run.path):
        raise CheckpointError(
            f"{run.path} already holds steps that resuming from {origin.path} would overwrite. "
            "Choose a new train.output_dir, or leave out train.resume_from."
        )
    return origin


def find_history(run: RunFolder, start: Checkpoint | None) -> History | None:
    if start:
        folder = run.path if _same(start.path.parent, run.path) else start.path.resolve().parent
        spent = _full_record(start.state.privacy, start.path / MANIFEST)
        return History(folder, start.state.settings, spent, max(spent.attempted_steps or 0, _attempts(folder)))
    if attempts := _attempts(run.path):
        spent = _full_record(run.read_json(PRIVACY_FILE), run.path / PRIVACY_FILE)
        return History(run.path, result_settings(load_config(run.path / CONFIG_FILE)), spent, attempts)
    return None


def take_over(history: History, start: Checkpoint | None, run: RunFolder) -> None:
    """Makes this folder's ledger count every earlier attempt, and `start` its newest checkpoint."""
    ledger = Ledger(run.path / LEDGER_FILE)
    if history.folder != run.path or ledger.steps_taken < history.attempts:
        ledger.start(history.attempts)
    for path in reversed(list_checkpoints(run.path)):
        if start is None or _same(path, start.path):
            break
        set_aside(path)  # `find_start` passes over only those that cannot be loaded


def _same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _attempts(folder: Path) -> int:
    """privacy.json runs ahead of the ledger, so it can stand in for one that was not copied with the run."""
    if os.path.lexists(folder / LEDGER_FILE):
        return Ledger(folder / LEDGER_FILE).steps_taken
    content = read_json(folder / PRIVACY_FILE)
    return 0 if content is None else _full_record(content, folder / PRIVACY_FILE).attempted_steps or 0


def _full_record(content: dict[str, Any] | None, source: Path) -> Spent:
    needed = ("epsilon", "attempted_steps", "planned_steps", "units", "sample_rate", "noise_multiplier")
    if content is None or any(content.get(name) is None for name in needed):
        raise CheckpointError(
            f"{source} is missing, or is not the record of a ppdp run. Restore it, or choose a new train.output_dir."
        )
    return parse_spent(content, source)
