"""Everything that one process settles before training starts: tokens, plan and starting point."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ppdp.backend.devices import check_devices
from ppdp.checkpoint.load import Checkpoint
from ppdp.checkpoint.save import clear_leftovers
from ppdp.config import Config, dump_config
from ppdp.console import say
from ppdp.errors import CheckpointError
from ppdp.files import DRAFTS
from ppdp.models.presets import is_preset
from ppdp.planning.room import check_room
from ppdp.planning.summary import show_summary
from ppdp.privacy.decoder import block_decoder
from ppdp.privacy.keys import Key
from ppdp.privacy.plan import PrivacyPlan
from ppdp.run import changes, resume
from ppdp.run.folder import CONFIG_FILE, RunFolder
from ppdp.run.inputs import Inputs, load_inputs, plan_privacy
from ppdp.run.job import DECODER_FILE, LOGS, Job
from ppdp.run.key_binding import RunIdentity, bind_key
from ppdp.run.ledger import LEDGER_FILE, Ledger
from ppdp.run.metrics import require_visualdl
from ppdp.run.statement import PrivacyStatement, round_up
from ppdp.run.stored_model import is_run_or_checkpoint, privacy_spent
from ppdp.run.tokens import install, tokens_of
from ppdp.version import __version__


@contextmanager
def prepared_run(config: Config) -> Iterator[tuple[Job, Inputs] | None]:
    """Holds the run's lock. Gives the job, which is saved in the folder too, and its inputs; None if it is finished."""
    model = config.model.name_or_path
    if not is_preset(model) and is_run_or_checkpoint(Path(model).expanduser()):
        raise CheckpointError(
            f"model.name_or_path is {model}, a run or a checkpoint. To go on with that run, give it as "
            "train.resume_from. To start a new one from its weights, give the folder that `ppdp merge` makes of it."
        )
    check_devices(config)
    key = Key.from_file(config.privacy.key_file) if config.privacy.key_file else None
    if config.train.visualdl:
        require_visualdl()
    run = RunFolder(config.train.output_dir)
    with run.held():
        clear_leftovers(run.path, DRAFTS)  # first, since they may be what fills the disk
        with ExitStack() as drafts:
            prepared = _prepare(config, key, run, drafts)
        yield prepared


def _prepare(config: Config, key: Key | None, run: RunFolder, drafts: ExitStack) -> tuple[Job, Inputs] | None:
    start = resume.find_start(config, run)
    history = resume.find_earlier_attempts(run, start)
    step = start.state.step if start else 0
    config = resume.with_token_rules(config, history)
    inputs = load_inputs(config)
    if history:
        changes.check_settings(history.settings, config, history.folder, saved=bool(start), finished=False)
    if start and start.state.model != inputs.source.spec.to_json():
        raise CheckpointError(f"{start.path} holds another model than model.name_or_path. {changes.NEW_RUN}")

    tokens = drafts.enter_context(tokens_of(config, inputs, run))
    store, warnings = tokens.train, [*tokens.warnings, *inputs.source.warnings]
    budget = changes.keeping_noise(config, history.settings, history.spent) if history else config
    plan = plan_privacy(budget, inputs.source.spec, store.corpora)
    digests = {"data": store.digest, "weights": inputs.source.digest()}
    if history:
        before = changes.check_digests(digests, history.folder)
        changes.check_plan(history.spent, plan, history.folder)
        digests = (before or {}) | digests
        if before is None and not (key and start and start.seal):
            missing = history.folder / changes.DIGESTS_FILE
            warnings.append(f"{missing} is missing, so the data cannot be compared with the earlier run's.")
    binding, identity = None, RunIdentity(config, digests["data"], digests["weights"], plan.noise_multiplier)
    same_streams = False
    if key:
        binding, notes = bind_key(identity, key, start, digests.get("key_check"))
        warnings, same_streams = warnings + notes, bool(start) and not notes
    if start and history:
        plan = plan.resumed(step, history.spent.restarted_blocks, same_streams)
    if start and history and step >= plan.steps:
        changes.check_settings(history.settings, config, history.folder, saved=True, finished=True)
        say(f"The run is already finished: {start.path} took {step} steps, with {privacy_spent(start).summary()}.")
        return None

    warnings += check_room(config, inputs.source.spec, store)
    job = Job(
        config=config,
        plan=plan,
        statement=_planned_statement(plan, key is not None, inputs, history, run),
        checkpoint=str(start.path.resolve()) if start else None,
        binding=binding,
        digest=identity.digest(binding) if binding else "",
        private_validation=tokens.private_validation,
        same_streams=same_streams,
        version=__version__,
    )
    # The config comes first: it is what tells the same command, run again, that this folder is its own.
    run.write_text(CONFIG_FILE, dump_config(config))
    run.write_json(changes.DIGESTS_FILE, digests)
    if plan.noise_block > 1:
        run.write_json(DECODER_FILE, {"steps": plan.steps, "decoder": block_decoder(plan.noise_block, plan.steps)})
    if history:
        resume.take_over(history, start, run)
    shutil.rmtree(run.path / LOGS, ignore_errors=True)
    install(tokens, run)
    job.save(run)
    warnings += _budget_warnings(job, run, start)
    show_summary(config, inputs.source.spec, plan, job.statement, warnings, start.path if start else None)
    return job, inputs


def _planned_statement(
    plan: PrivacyPlan, keyed: bool, inputs: Inputs, history: resume.EarlierAttempts | None, run: RunFolder
) -> PrivacyStatement:
    """A resume never forgets what the run has stated, though the starting model's folder may have lost its own."""
    earlier = inputs.already_spent()
    if history:
        keyed = keyed or history.spent.key_file_used
        earlier = [*(one for one in earlier if one not in history.spent.earlier), *history.spent.earlier]
    with suppress(CheckpointError, ValueError):  # the accountant takes seconds, so the last launch's work is kept
        if (last := Job.load(run)).plan == plan and last.version == __version__:
            return last.statement.model_copy(update={"key_file_used": keyed, "earlier": earlier})
    return PrivacyStatement.planned(plan, keyed, earlier)


def _budget_warnings(job: Job, run: RunFolder, start: Checkpoint | None) -> list[str]:
    found, target, epsilon = [], job.config.privacy.target_epsilon, job.statement.epsilon
    lost = Ledger(run.path / LEDGER_FILE).steps_taken - (start.state.step if start else 0)
    if job.plan.enabled and lost > 0:
        found.append(f"Steps begun before and not in these weights: {lost:,}. See epsilon_including_lost_steps.")
    if job.plan.restarted_blocks:
        found.append(
            f"Noise blocks begun anew by a resume from inside one: {job.plan.restarted_blocks}. They count, so the run "
            f"will end at epsilon {round_up(epsilon)}."
        )
    elif job.plan.enabled and target and epsilon and epsilon > target * (1 + 1e-6):
        found.append(
            f"The noise that this run began with gives epsilon {round_up(epsilon)}, above privacy.target_epsilon."
        )
    return found + job.plan.warnings()
