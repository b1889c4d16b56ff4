"""What may change on a resume. Any change that the accounting would not cover is refused, with the reason."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ppdp import __version__
from ppdp.checkpoint.files import read_json
from ppdp.checkpoint.spent import Spent
from ppdp.config import Config
from ppdp.errors import CheckpointError
from ppdp.privacy.keys import Key
from ppdp.privacy.plan import PrivacyPlan

DIGESTS_FILE = "private/digests.json"
NEW_RUN = "Restore it to resume, or choose a new train.output_dir to start another run."
_FRESH_NOISE = "set privacy.key_file=null to go on with fresh noise"

_KEYED = "privacy.key_file"
_PATHS = {"model.name_or_path", "model.tokenizer", "data.train", "data.validation", "data.labels"}
_NEUTRAL_IN_TRAIN = (
    "micro_batch_size output_dir resume_from log_steps log_private_metrics eval_steps save_steps keep_checkpoints "
    "visualdl"
)
_NEUTRAL = {*_PATHS, "data.max_validation_units", *(f"train.{name}" for name in _NEUTRAL_IN_TRAIN.split())}
_LENGTH = {"train.max_steps", "train.epochs", "privacy.target_epsilon", "privacy.noise_multiplier"}


def result_settings(config: Config) -> dict[str, Any]:
    """The settings that shape the trained weights, by dotted name. Of the key file, only whether there is one."""
    sections = config.model_dump(exclude={"parallel", "recipe"})
    flat = {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    shaping = {key: value for key, value in flat.items() if key not in _NEUTRAL}
    return {"recipe": config.recipe, **shaping, _KEYED: config.privacy.key_file is not None}


def make_digests(config: Config, data: str, weights: str) -> dict[str, str]:
    """`run` is what a key file's key is bound to, so that a changed run gets new noise."""
    content = [__version__, data, weights, result_settings(config)]
    run = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    digests = {"data": data, "weights": weights, "run": run}
    if config.privacy.key_file:
        # One-way, and independent of the keys that training derives.
        digests["key_check"] = Key.from_file(config.privacy.key_file).derive("check", run).secret[:8].hex()
    return digests


def check_settings(before: dict[str, Any], config: Config, folder: Path, finished: bool) -> None:
    """The length and budget are judged by `check_plan`. The optimizer's rates cost no privacy, and may change."""
    now = result_settings(config)
    if now.pop(_KEYED) and not before.get(_KEYED):
        # The key may have made these steps' noise before, for other weights: the difference would cancel it.
        raise CheckpointError(
            f"{folder} holds steps taken without a key file, and adding one now could use the same noise twice. "
            f"Choose a new train.output_dir, or {_FRESH_NOISE}."
        )
    for key, value in now.items():
        free = key in _LENGTH or (key.startswith("optimizer.") and key != "optimizer.name" and not finished)
        if not free and before.get(key, value) != value:
            raise CheckpointError(f"{folder} holds a run with {key} = {before[key]!r}, not {value!r}. {NEW_RUN}")


def check_plan(before: Spent, plan: PrivacyPlan, folder: Path) -> None:
    """The accountant composes equal steps, so only their number may change."""
    for name in ("units", "sample_rate", "noise_multiplier"):
        old, new = getattr(before, name), getattr(plan, name)
        if old != new:
            keep = f"Set privacy.noise_multiplier={old} to resume, or choose a new train.output_dir."
            raise CheckpointError(
                f"{folder} holds a run with {name} {old}, but these settings and data give {new}, and one epsilon "
                f"cannot cover both. {keep if name == 'noise_multiplier' else NEW_RUN}"
            )


def check_digests(digests: dict[str, str], folder: Path) -> list[str]:
    """Returns warnings. Without the old run's private folder nothing can be compared, and epsilon still holds."""
    before = read_json(folder / DIGESTS_FILE)
    if before is None:
        return [f"{folder / DIGESTS_FILE} is missing, so the data cannot be compared with the earlier run's."]
    for name, what in (("data", "training data or its tokenizer"), ("weights", "starting model")):
        if before.get(name) != digests[name]:
            raise CheckpointError(f"The {what} has changed since the run in {folder} began. {NEW_RUN}")
    if "key_check" not in digests or before.get("key_check") == digests["key_check"]:
        return []
    if "key_check" in before and before.get("run") != digests["run"]:
        raise CheckpointError(
            f"The settings or ppdp's version have changed since the run in {folder} began, so privacy.key_file "
            f"cannot repeat it. Restore them, or {_FRESH_NOISE}."
        )
    raise CheckpointError(
        f"privacy.key_file is not the key that the run in {folder} last used, and changing keys could use the same "
        f"noise twice. Give the same key, if there was one, or {_FRESH_NOISE}."
    )
