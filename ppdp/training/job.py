"""Everything that one process settles before training starts: tokens, plan and starting point."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ppdp.backend.devices import check_devices
from ppdp.checkpoint.load import Checkpoint
from ppdp.config import Config, build_config, dump_config
from ppdp.errors import CheckpointError
from ppdp.privacy.keys import Key
from ppdp.privacy.plan import PrivacyPlan
from ppdp.training import resume
from ppdp.training.inputs import Inputs, load_inputs, plan_privacy
from ppdp.training.ledger import Ledger
from ppdp.training.metrics import require_visualdl
from ppdp.training.privacy_record import LEDGER_FILE, PRIVACY_FILE, PrivacyRecord, already_spent
from ppdp.training.run_folder import LOCK_FILE, RunFolder
from ppdp.training.terminal import say, show_summary

JOB_FILE = "private/job.json"
TOKENS = "private/tokens"
LOGS = "private/logs"


@dataclass(frozen=True)
class Job:
    config: Config
    record: PrivacyRecord
    digest: str
    checkpoint: str | None

    def save(self, run: RunFolder) -> None:
        run.write_json(JOB_FILE, {**asdict(self), "config": self.config.model_dump()})

    @classmethod
    def load(cls, run: RunFolder) -> "Job":
        saved = run.read_json(JOB_FILE)
        if saved is None:
            raise CheckpointError(f"This host cannot see {run.path}. All hosts must share train.output_dir.")
        record = PrivacyRecord(**{**saved["record"], "plan": PrivacyPlan(**saved["record"]["plan"])})
        return cls(build_config(saved["config"]), record, saved["digest"], saved["checkpoint"])


@contextmanager
def prepared_run(config: Config) -> Iterator[RunFolder | None]:
    """Holds the run's lock. Gives the folder with its job saved, or None where the run is already finished."""
    inputs = load_inputs(config)
    check_devices(config)
    if config.privacy.key_file:
        Key.from_file(config.privacy.key_file)
    if config.train.visualdl:
        require_visualdl()
    run = RunFolder(config.train.output_dir)
    existed = run.path.exists()
    with run.lock():
        fresh = run.private / "tokens.new"
        shutil.rmtree(fresh, ignore_errors=True)
        try:
            unfinished = _prepare(config, inputs, run, fresh)
        except BaseException:
            shutil.rmtree(fresh, ignore_errors=True)
            if not existed and {path.name for path in run.path.iterdir()} == {LOCK_FILE, "private"}:
                shutil.rmtree(run.path)
            raise
        yield run if unfinished else None


def _prepare(config: Config, inputs: Inputs, run: RunFolder, fresh: Path) -> bool:
    start = resume.find_start(config, run)
    earlier = _earlier_attempt(run, start)
    if earlier:
        finished = start is not None and start.state.step >= earlier.privacy["planned_steps"]
        resume.check_settings(earlier.settings, config, earlier.folder, finished)

    store = inputs.tokenize(config.data.train, fresh / "train")
    warnings = list(store.warnings)
    if config.data.validation:
        warnings += inputs.tokenize(config.data.validation, fresh / "validation", validation=True).warnings
    plan = plan_privacy(config, len(store))
    digests = {"data": store.digest, "weights": inputs.source.digest()}
    digests["run"] = resume.run_digest(config, digests["data"], digests["weights"])
    keyed = config.privacy.key_file is not None
    if earlier:
        warnings += resume.check_digests(digests, earlier.folder, keyed)
        resume.check_plan(earlier.privacy, plan, earlier.folder)
        keyed = keyed or earlier.privacy["key_file_used"]
    if start and start.state.model != inputs.source.spec.to_json():
        raise CheckpointError(f"{start.path} holds another model than model.name_or_path. {resume.NEW_RUN}")
    record = PrivacyRecord(plan, keyed, already_spent(inputs.source.folder))

    if start and start.state.step >= plan.steps:
        shutil.rmtree(fresh)
        spent = float(start.state.privacy["epsilon"])
        say(f"The run is already finished: {start.path} took {start.state.step} steps, at epsilon {spent:.4g}.")
        return False
    if start:
        resume.carry_ledger(start, run)
    for stale in (TOKENS, LOGS):
        shutil.rmtree(run.path / stale, ignore_errors=True)
    fresh.rename(run.path / TOKENS)
    run.write_json(resume.DIGESTS_FILE, digests)
    run.write_text(resume.CONFIG_FILE, dump_config(config))
    Job(config, record, digests["run"], str(start.path.resolve()) if start else None).save(run)
    show_summary(config, inputs.source.spec, record, warnings + plan.warnings(), start.path if start else None)
    return True


@dataclass(frozen=True)
class _Attempt:
    folder: Path
    settings: dict[str, Any]
    privacy: dict[str, Any]


def _earlier_attempt(run: RunFolder, start: Checkpoint | None) -> _Attempt | None:
    """What this run must agree with: its checkpoint, or steps that were taken and never saved."""
    if start:
        return _Attempt(start.path.resolve().parent, start.state.settings, start.state.privacy)
    privacy = run.read_json(PRIVACY_FILE)
    stored = resume.stored_config(run) if privacy and Ledger(run.path / LEDGER_FILE).steps_taken else None
    return _Attempt(run.path, resume.result_settings(stored), privacy) if stored and privacy else None
