"""Takes a run's folder, and writes into it what the ranks need: tokens, plan and starting point."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ppdp.backend.devices import check_devices
from ppdp.checkpoint.load import Checkpoint
from ppdp.checkpoint.manifest import MANIFEST
from ppdp.checkpoint.save import NEEDED, clear_leftovers
from ppdp.config import Config, dump_config
from ppdp.console import say
from ppdp.files import DRAFTS
from ppdp.launch.settling import Settled, check_setup, settle
from ppdp.planning.room import check_room
from ppdp.planning.summary import show_summary
from ppdp.privacy.decoder import block_decoder
from ppdp.run import changes, launches, resume
from ppdp.run.folder import CONFIG_FILE, RunFolder
from ppdp.run.inputs import Inputs
from ppdp.run.job import DECODER_FILE, LOGS, Job, Round
from ppdp.run.ledger import EVALUATIONS_FILE, LEDGER_FILE, Ledger
from ppdp.run.sources import privacy_spent
from ppdp.run.statement import round_up
from ppdp.run.tokens import install, tokens_of


@contextmanager
def prepared_run(config: Config, round: Round | None = None) -> Iterator[tuple[Job, Inputs] | None]:
    """Holds the run's lock. Gives the job, which is saved in the folder too, and its inputs; None if it is finished."""
    check_devices(config)
    key, run = check_setup(config), RunFolder(config.train.output_dir)
    with run.held():
        clear_leftovers(run.path, DRAFTS)  # first, since they may be what fills the disk
        with ExitStack() as drafts:
            settled = settle(
                config, key, run, lambda own, inputs: drafts.enter_context(tokens_of(own, inputs, run)), round=round
            )
            if settled.finished and (start := settled.start):
                spent = privacy_spent(start).summary()
                say(f"The run is already finished: {start.path} took {start.state.step} steps, with {spent}.")
            else:
                _write(settled, run)
        yield None if settled.finished else (settled.job, settled.inputs)


def _write(settled: Settled, run: RunFolder) -> None:
    config, job, start, spec = settled.config, settled.job, settled.start, settled.inputs.source.spec
    plan, warnings = job.plan, settled.warnings + check_room(config, spec, settled.tokens.train)
    launches.charge(job, run.path)
    # The config comes first: it is what tells the same command, run again, that this folder is its own.
    run.write_text(CONFIG_FILE, dump_config(config))
    run.write_json(changes.DIGESTS_FILE, settled.digests)
    if plan.noise_block > 1:
        run.write_json(DECODER_FILE, {"steps": plan.steps, "decoder": block_decoder(plan.noise_block, plan.steps)})
    if settled.history:
        if plan.holdout:
            attempted = launches.evaluations_attempted(settled.history.folder, job.evaluations_taken)
            ledger = Ledger(run.path / EVALUATIONS_FILE)
            ledger.charge_up_to(max(attempted, ledger.steps_taken))
        resume.take_over(settled.history, start, run)
    shutil.rmtree(run.path / LOGS, ignore_errors=True)
    if job.base and Path(job.base.name, MANIFEST).exists():
        with suppress(OSError):  # a folder that cannot be written cannot be pruned either
            Path(job.base.name, NEEDED).touch()
    install(settled.tokens, run)
    job.save(run)
    warnings += _budget_warnings(job, run, start)
    if job.round is None:
        show_summary(config, spec, plan, job.statement, warnings, start.path if start else None)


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
