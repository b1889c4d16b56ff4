"""Everything that one process settles before training starts: tokens, plan and starting point."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ppdp.backend.devices import check_devices
from ppdp.checkpoint.files import DRAFTS, writing
from ppdp.checkpoint.model_files import is_run_or_checkpoint, privacy_spent
from ppdp.checkpoint.save import clear_leftovers
from ppdp.checkpoint.spent import parse_spent
from ppdp.config import Config, build_config, dump_config
from ppdp.errors import CheckpointError
from ppdp.models import is_preset
from ppdp.privacy.keys import Key
from ppdp.privacy.plan import PrivacyPlan
from ppdp.training import changes, resume
from ppdp.training.inputs import Inputs, load_inputs, plan_privacy
from ppdp.training.ledger import Ledger
from ppdp.training.metrics import require_visualdl
from ppdp.training.privacy_record import LEDGER_FILE, PRIVACY_FILE, PrivacyRecord, already_spent
from ppdp.training.run_folder import CONFIG_FILE, LOCK_FILE, RunFolder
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
    launch_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Tells this launch's job from one left in a folder of the same name on another host."""

    def save(self, run: RunFolder) -> None:
        run.write_json(JOB_FILE, {**asdict(self), "config": self.config.model_dump()})

    @classmethod
    def load(cls, run: RunFolder) -> "Job":
        saved = run.read_json(JOB_FILE)
        if saved is None:
            raise CheckpointError(f"{run.path / JOB_FILE} was removed as the run began. Run the command again.")
        record = PrivacyRecord(**{**saved["record"], "plan": PrivacyPlan(**saved["record"]["plan"])})
        return cls(**{**saved, "config": build_config(saved["config"]), "record": record})


@contextmanager
def prepared_run(config: Config) -> Iterator[Job | None]:
    """Holds the run's lock. Gives the job, which is also saved in the folder, or None where the run is finished."""
    model = config.model.name_or_path
    if not is_preset(model) and is_run_or_checkpoint(Path(model).expanduser()):
        raise CheckpointError(
            f"model.name_or_path is {model}, a run or a checkpoint. To go on with that run, give it as "
            "train.resume_from. To start a new one from its weights, give the folder that `ppdp merge` makes of it."
        )
    inputs = load_inputs(config)
    check_devices(config)
    if config.privacy.key_file:
        Key.from_file(config.privacy.key_file)
    if config.train.visualdl:
        require_visualdl()
    run = RunFolder(config.train.output_dir)
    existed = os.path.lexists(run.path)
    with run.lock():
        fresh = run.private / "tokens.new"
        shutil.rmtree(fresh, ignore_errors=True)
        clear_leftovers(run.path, DRAFTS)  # first, since they may be what fills the disk
        try:
            job = _prepare(config, inputs, run, fresh)
        finally:
            shutil.rmtree(fresh, ignore_errors=True)
            if not existed and {path.name for path in run.path.iterdir()} == {LOCK_FILE, "private"}:
                shutil.rmtree(run.path)
        yield job


def _prepare(config: Config, inputs: Inputs, run: RunFolder, fresh: Path) -> Job | None:
    start = resume.find_start(config, run)
    history = resume.find_history(run, start)
    step = start.state.step if start else 0
    if history:
        changes.check_settings(history.settings, config, history.folder, finished=False)
    if start and start.state.model != inputs.source.spec.to_json():
        raise CheckpointError(f"{start.path} holds another model than model.name_or_path. {changes.NEW_RUN}")
    earlier = already_spent(inputs.source.folder)

    store = inputs.tokenize(config.data.train, fresh / "train")
    warnings = list(store.warnings)
    if config.data.validation:
        warnings += inputs.tokenize(config.data.validation, fresh / "validation", validation=True).warnings
    plan = plan_privacy(config, len(store))
    digests = changes.make_digests(config, store.digest, inputs.source.digest())
    if history:
        warnings += changes.check_digests(digests, history.folder)
        changes.check_plan(history.spent, plan, history.folder)
    if start and history and step >= plan.steps:
        changes.check_settings(history.settings, config, history.folder, finished=True)
        spent = parse_spent(privacy_spent(start), PRIVACY_FILE)
        say(f"The run is already finished: {start.path} took {step} steps, with {spent.summary()}.")
        return None

    keyed = config.privacy.key_file is not None or bool(history and history.spent.key_file_used)
    job = Job(config, PrivacyRecord(plan, keyed, earlier), digests["run"], str(start.path.resolve()) if start else None)
    # The config comes first: it is what tells the same command, run again, that this folder is its own.
    run.write_text(CONFIG_FILE, dump_config(config))
    run.write_json(changes.DIGESTS_FILE, digests)
    if history:
        resume.take_over(history, start, run)
    with writing(run.path / TOKENS):
        for stale in (TOKENS, LOGS):
            shutil.rmtree(run.path / stale, ignore_errors=True)
        fresh.rename(run.path / TOKENS)
    job.save(run)
    if (lost := Ledger(run.path / LEDGER_FILE).steps_taken - step) > 0 and plan.enabled:
        warnings.append(f"Steps begun before and not in these weights: {lost:,}. See epsilon_including_lost_steps.")
    show_summary(config, inputs.source.spec, job.record, warnings + plan.warnings(), start.path if start else None)
    return job
