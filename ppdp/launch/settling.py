"""All that can refuse a run, and the job that it then has. It changes no run, so `plan` and `train` share it."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ppdp.checkpoint.load import Checkpoint
from ppdp.config import Config, load_config, with_overrides
from ppdp.data.store import TokenStore
from ppdp.errors import CheckpointError, ConfigError
from ppdp.files import digest_of
from ppdp.models.formats.hub import awaits_download, require_hub_weights
from ppdp.privacy.keys import Key
from ppdp.privacy.plan import PrivacyPlan, with_evaluations
from ppdp.run import changes, launches, resume
from ppdp.run.best import Best, check_best_metric
from ppdp.run.calendar import evaluations_after, evaluations_until
from ppdp.run.folder import CONFIG_FILE, RunFolder
from ppdp.run.inputs import Inputs, load_inputs, plan_privacy
from ppdp.run.job import Job, Round
from ppdp.run.key_binding import RunIdentity, bind_key
from ppdp.run.metrics import METRICS_FILE, rows_until
from ppdp.run.sources import base_for
from ppdp.run.statement import PrivacyStatement
from ppdp.run.tokens import Tokens
from ppdp.run.trackers import require_trackers
from ppdp.version import __version__


@dataclass(frozen=True)
class Settled:
    """A launch that nothing refuses."""

    config: Config
    """As the run keeps it. The job's also names the very checkpoint that it starts from."""
    job: Job
    inputs: Inputs
    tokens: Tokens
    start: Checkpoint | None
    history: resume.EarlierAttempts | None
    digests: dict[str, str]
    warnings: list[str]
    finished: bool


def check_setup(config: Config) -> Key | None:
    """What needs neither the data nor the model. Returns the key file's key."""
    require_trackers(config.train.trackers)
    check_best_metric(config)
    return Key.from_file(config.privacy.key_file) if config.privacy.key_file else None


def settle(
    config: Config,
    key: Key | None,
    run: RunFolder,
    tokens_for: Callable[[Config, Inputs], Tokens],
    dry: bool = False,
    round: Round | None = None,
) -> Settled:
    """A `dry` one downloads no weights for a new run, and does not read them through."""
    start = resume.find_start(config, run)
    history = resume.find_earlier_attempts(run, start)
    step, light = start.state.step if start else 0, dry and not history
    config = _with_revision(resume.with_token_rules(config, history), history)
    inputs = _inputs_at_hand(config) if light else load_inputs(config)
    if history:
        _check_same_run(config, inputs, run, start, history)

    tokens = tokens_for(config, inputs)
    if (config.train.best_metric or round) and tokens.private_validation:
        raise ConfigError(
            "The validation data is mostly training data, so choosing by it would leak it. "
            "Give public data as data.validation, or use data.holdout."
        )
    store, warnings = tokens.train, [*tokens.warnings, *inputs.source.warnings]
    budget = changes.keeping_noise(config, history.settings, history.spent) if history else config
    fixed = round.statement.holdout if round else history.spent.holdout if history else None
    plan = plan_privacy(budget, inputs.source.spec, store.corpora, fixed.noise_multiplier if fixed else None)
    digests = {"data": _data_digest(store, config), "weights": "" if light else inputs.source.digest()}
    if start and start.base and start.base.digest != digests["weights"]:
        raise CheckpointError(f"The starting model has changed since {start.path} was saved. {changes.NEW_RUN}")
    if history:
        before = changes.check_digests(digests, history.folder)
        changes.check_plan(history.spent, plan, history.folder)
        digests = (before or {}) | digests
        if before is None and not (key and start and start.seal):
            missing = history.folder / changes.DIGESTS_FILE
            warnings.append(f"{missing} is missing, so the data cannot be compared with the earlier run's.")

    binding, identity = None, RunIdentity(config, digests["data"], digests["weights"], plan.noise_multiplier)
    same_streams = finished = False
    if key:
        binding, notes = bind_key(identity, key, start, digests.get("key_check"))
        warnings, same_streams = warnings + notes, bool(start) and not notes
    if start and history:
        plan = plan.resumed(step, history.spent.restarted_blocks, same_streams or step >= plan.steps)
        finished = step >= plan.steps or Best(config, run.path, rows_until(run.path / METRICS_FILE, step)).exhausted
    if history:
        _check_may_go_on(config, plan, history, finished, round)
    taken = 0
    if plan.holdout and not round:
        taken = _evaluations_taken(config, plan, history, step)
        planned = taken + evaluations_after(config, plan.noise_block, step, plan.steps)
        plan = with_evaluations(plan, plan.holdout.evaluations if finished else planned, plan.holdout.noise_multiplier)

    kept, whole = inputs.source.kept, start is not None and start.base is None
    config = with_overrides(config, {"model.revision": kept.revision}) if kept else config
    job = Job(
        config=with_overrides(config, {"model.name_or_path": kept.name}) if kept else config,
        plan=plan,
        statement=_planned_statement(plan, key is not None, inputs, history, run, round),
        checkpoint=str(start.path.resolve()) if start else None,
        binding=binding,
        digest=identity.digest(binding) if binding else "",
        private_validation=tokens.private_validation,
        same_streams=same_streams,
        base=None if whole else base_for(inputs.source, digests["weights"], run.path),
        round=round,
        evaluations_taken=taken,
        version=__version__,
    )
    job.statement = launches.with_total(job.statement if round else launches.listed_in(job, run.path, history, step))
    if history and history.spent.chosen_among:
        job.statement = job.statement.model_copy(update={"chosen_among": plan.steps})
    if not finished:
        launches.charge(job, run.path, dry=True)
    return Settled(config, job, inputs, tokens, start, history, digests, warnings, finished)


def _check_same_run(
    config: Config, inputs: Inputs, run: RunFolder, start: Checkpoint | None, history: resume.EarlierAttempts
) -> None:
    changes.check_settings(history.settings, config, history.folder, saved=bool(start), finished=False)
    if start and history.folder == run.path:
        _check_same_best(config, run)
    if start and start.state.model != inputs.source.spec.to_json():
        raise CheckpointError(f"{start.path} holds another model than model.name_or_path. {changes.NEW_RUN}")


def _check_may_go_on(
    config: Config, plan: PrivacyPlan, history: resume.EarlierAttempts, finished: bool, round: Round | None
) -> None:
    if finished:
        changes.check_settings(history.settings, config, history.folder, saved=True, finished=True)
    elif history.spent.search and not round:
        raise CheckpointError(
            f"{history.folder} belongs to a search, whose steps were fixed beforehand. To finish that, run `ppdp tune` "
            "again. To train further, give it as model.name_or_path of a new run."
        )
    if plan.steps < (chosen := history.spent.chosen_among or 0):
        raise CheckpointError(f"{history.folder} has claimed its whole plan of {chosen} steps. Plan no fewer.")


def _evaluations_taken(config: Config, plan: PrivacyPlan, history: resume.EarlierAttempts | None, step: int) -> int:
    rows = rows_until(history.folder / METRICS_FILE, step) if history else []
    shown = sum("eval_loss" in row for row in rows)  # an earlier last step had one, due or not
    return max(evaluations_until(config, plan.noise_block, step), shown)


def _check_same_best(config: Config, run: RunFolder) -> None:
    with suppress(ConfigError):
        if (before := load_config(run.path / CONFIG_FILE).train.best_metric) != config.train.best_metric:
            raise CheckpointError(
                f"{run.path} holds a run with train.best_metric = {before}, which decides the checkpoints that it "
                "keeps. Restore it, or give the run as train.resume_from with a new train.output_dir."
            )


def _data_digest(store: TokenStore, config: Config) -> str:
    """A holdout also rests on users' names, which the tokens do not show."""
    held = config.data.holdout and store.held_out(config.data.holdout)
    return (
        digest_of(store.digest.encode(), held.astype("<i8").tobytes()) if isinstance(held, np.ndarray) else store.digest
    )


def _with_revision(config: Config, history: resume.EarlierAttempts | None) -> Config:
    """A resume keeps to the commit that the run began with, wherever the hub's branch has moved."""
    if history and not config.model.revision and not os.path.isdir(Path(config.model.name_or_path).expanduser()):  # noqa: PTH112
        with suppress(ConfigError):
            if (before := load_config(history.folder / CONFIG_FILE).model).name_or_path == config.model.name_or_path:
                return with_overrides(config, {"model.revision": before.revision})
    return config


def _inputs_at_hand(config: Config) -> Inputs:
    inputs = load_inputs(config, weights=False)
    if (kept := inputs.source.kept) is None:
        return inputs
    if not awaits_download(kept.folders[-1]):
        return load_inputs(config)
    if len(kept.folders) == 1:
        require_hub_weights(kept.name, kept.revision)
    return inputs


def _planned_statement(
    plan: PrivacyPlan,
    keyed: bool,
    inputs: Inputs,
    history: resume.EarlierAttempts | None,
    run: RunFolder,
    round: Round | None,
) -> PrivacyStatement:
    """A resume never forgets what the run has stated, though the starting model's folder may have lost its own."""
    earlier = inputs.already_spent()
    if history:
        keyed = keyed or history.spent.key_file_used
        earlier = [*(one for one in earlier if one not in history.spent.earlier), *history.spent.earlier]
    update = {"key_file_used": keyed, "earlier": earlier}
    if round:
        return round.statement.model_copy(update={**update, "restarted_blocks": plan.restarted_blocks})
    with suppress(CheckpointError, ValueError):  # the accountant takes seconds, so the last launch's work is kept
        if (last := Job.load(run)).plan == plan and last.version == __version__ and not last.statement.chosen_among:
            return last.statement.model_copy(update=update)
    return PrivacyStatement.planned(plan, keyed, earlier)
