"""Decides where a run continues from, and refuses any change that its accounting would not cover."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ppdp import __version__
from ppdp.checkpoint.files import read_json
from ppdp.checkpoint.load import Checkpoint, last_good_checkpoint, list_checkpoints, open_checkpoint
from ppdp.config import Config, load_config
from ppdp.errors import CheckpointError
from ppdp.privacy.plan import PrivacyPlan
from ppdp.training.ledger import Ledger
from ppdp.training.privacy_record import LEDGER_FILE
from ppdp.training.run_folder import RunFolder

DIGESTS_FILE = "private/digests.json"
CONFIG_FILE = "config.yaml"
NEW_RUN = "Restore it to resume, or choose a new train.output_dir to start another run."

_PATHS = {"model.name_or_path", "model.tokenizer", "data.train", "data.validation", "data.labels", "privacy.key_file"}
_NEUTRAL_IN_TRAIN = (
    "micro_batch_size output_dir resume_from log_steps log_private_metrics eval_steps save_steps keep_checkpoints "
    "visualdl"
)
_NEUTRAL = {*_PATHS, "data.max_validation_units", *(f"train.{name}" for name in _NEUTRAL_IN_TRAIN.split())}
_LENGTH = {"train.max_steps", "train.epochs", "privacy.target_epsilon", "privacy.noise_multiplier"}


def result_settings(config: Config) -> dict[str, Any]:
    """The settings that shape the trained weights, by dotted name."""
    sections = config.model_dump(exclude={"parallel", "recipe"})
    flat = {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    return {"recipe": config.recipe} | {key: value for key, value in flat.items() if key not in _NEUTRAL}


def run_digest(config: Config, data_digest: str, weights_digest: str) -> str:
    """What a key file's key is bound to, so that a changed run gets new noise."""
    content = [__version__, data_digest, weights_digest, result_settings(config)]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def stored_config(run: RunFolder) -> Config | None:
    path = run.path / CONFIG_FILE
    return load_config(path) if path.exists() else None


def find_start(config: Config, run: RunFolder) -> Checkpoint | None:
    """The checkpoint to continue from, checked whole; None for a run that begins at step 0."""
    own = list_checkpoints(run.path)
    if config.train.resume_from is None:
        return open_checkpoint(run.path) if own else None
    stored, newest = stored_config(run), last_good_checkpoint(run.path)
    if stored and stored.train.resume_from == config.train.resume_from:  # the same command again
        return open_checkpoint(newest or config.train.resume_from)
    origin = open_checkpoint(config.train.resume_from)
    if origin.path.resolve().parent == run.path.resolve():
        used = newest is not None and newest.resolve() != origin.path.resolve()
    else:
        used = bool(own) or Ledger(run.path / LEDGER_FILE).steps_taken > 0
    if used:
        raise CheckpointError(
            f"{run.path} already holds steps that resuming from {origin.path} would overwrite. "
            "Choose a new train.output_dir, or leave out train.resume_from."
        )
    return origin


def check_settings(before: dict[str, Any], config: Config, folder: Path, finished: bool) -> None:
    """The length and budget are judged by `check_plan`. The optimizer's rates cost no privacy, and may change."""
    for key, value in result_settings(config).items():
        free = key in _LENGTH or (key.startswith("optimizer.") and key != "optimizer.name" and not finished)
        if not free and before.get(key, value) != value:
            raise CheckpointError(f"{folder} holds a run with {key} = {before[key]!r}, not {value!r}. {NEW_RUN}")


def check_plan(before: dict[str, Any], plan: PrivacyPlan, folder: Path) -> None:
    """The accountant composes equal steps, so only their number may change."""
    for name in ("units", "sample_rate", "noise_multiplier"):
        if before[name] != getattr(plan, name):
            raise CheckpointError(
                f"{folder} holds a run with {name} {before[name]:g}, but these settings and data give "
                f"{getattr(plan, name):g}, and one epsilon cannot cover both. {NEW_RUN}"
            )


def check_digests(digests: dict[str, str], folder: Path, keyed: bool) -> list[str]:
    """Returns warnings. Without the old run's private folder nothing can be compared, and epsilon still holds."""
    before = read_json(folder / DIGESTS_FILE)
    if before is None:
        return [f"{folder / DIGESTS_FILE} is missing, so the data cannot be compared with the earlier run's."]
    for name, what in (("data", "training data"), ("weights", "starting model")):
        if before.get(name) != digests[name]:
            raise CheckpointError(f"The {what} has changed since the run in {folder} began. {NEW_RUN}")
    if keyed and before.get("run") != digests["run"]:
        raise CheckpointError(
            f"The settings or ppdp's version have changed since the run in {folder} began, so privacy.key_file "
            "cannot repeat it. Restore them, or set privacy.key_file=null to go on with fresh noise."
        )
    return []


def carry_ledger(start: Checkpoint, run: RunFolder) -> None:
    """Steps attempted in the checkpoint's own folder, lost ones too, count in this one."""
    origin, ledger = start.path.resolve().parent, Ledger(run.path / LEDGER_FILE)
    attempts = max(int(start.state.privacy["attempted_steps"]), Ledger(origin / LEDGER_FILE).steps_taken)
    if origin != run.path.resolve() or ledger.steps_taken < attempts:
        ledger.start(attempts)
