"""A run's launches as spends: those that it inherits, its own, and their total with the starting model's."""

import json
import uuid
from collections.abc import Mapping
from pathlib import Path

from ppdp.config import Config
from ppdp.files import digest_of
from ppdp.privacy.budget_file import BudgetFile
from ppdp.privacy.plan import PrivacyPlan
from ppdp.privacy.spending import Spend, total_epsilon, union
from ppdp.run.job import Job
from ppdp.run.ledger import EVALUATIONS_FILE, Ledger, charged_steps
from ppdp.run.resume import EarlierAttempts
from ppdp.run.statement import PrivacyStatement

_NOT_IN_A_LOT = {"train", "validation", "max_validation_units", "max_seq_len", "labels"}


def new_id() -> str:
    return uuid.uuid4().hex


def split_of(config: Config) -> str | None:
    """Equal for runs that are certain to hold out the same units. A window's tokens depend on too much to tell."""
    if not config.data.holdout:
        return None
    data, unit = config.data, config.privacy.unit
    how = [data.user_field] if unit == "user" else [config.recipe, data.model_dump(exclude=_NOT_IN_A_LOT)]
    return new_id() if unit == "sequence" else digest_of(json.dumps([data.holdout, how]).encode())[:16]


def spends_of(plan: PrivacyPlan, counts: Mapping[str, int], **names: str | None) -> list[Spend]:
    """With so many events on each side. `names` are the launch, the run, its name and any split."""
    sample_rate, noise, _ = plan.mechanism.terms(0)
    sides = {
        "training": (sample_rate, noise),
        **({"holdout": (1.0, plan.holdout.noise_multiplier)} if plan.holdout else {}),
    }
    shared = {**names, "unit": plan.unit, "delta": plan.delta}
    return [
        Spend.model_validate(
            {**shared, "side": side, "sample_rate": rate, "noise_multiplier": sigma, "count": counts[side]}
        )
        for side, (rate, sigma) in sides.items()
    ]


def events_after(plan: PrivacyPlan, step: int, lost_steps: int) -> int:
    """On the training side. A restarted block is among the lost steps, and in the plan's own count too."""
    return plan.mechanism.terms(max(step + lost_steps - plan.restarted_blocks * plan.noise_block, step))[2]


def evaluations_attempted(folder: Path, taken: int) -> int:
    """At least those `taken`. privacy.json can stand in for a ledger that was not copied with the run."""
    if (folder / EVALUATIONS_FILE).exists() or (spent := PrivacyStatement.read(folder)) is None or spent.search:
        return max(Ledger(folder / EVALUATIONS_FILE).steps_taken, taken)
    return max(sum(spend.count for spend in spent.launches if spend.side == "holdout"), taken)


def inherited(history: EarlierAttempts, plan: PrivacyPlan, evaluations: int) -> list[Spend]:
    """privacy.json runs ahead of the ledgers, so its last launch is cut back to what they show was begun."""
    listed = union(history.spent.launches, (PrivacyStatement.read(history.folder) or history.spent).launches)
    left, found = {"training": -(-history.attempts // plan.noise_block), "holdout": evaluations}, []
    for spend in listed:
        found.append(spend.times(min(spend.count, left[spend.side])))
        left[spend.side] -= found[-1].count
    return [spend for spend in found if spend.count]


def own_counts(before: list[Spend], events: int, evaluations: int) -> dict[str, int]:
    """Of a lineage's totals, what the launches `before` do not hold."""
    totals = {"training": events, "holdout": evaluations}
    return {
        side: max(total - sum(one.count for one in before if one.side == side), 0) for side, total in totals.items()
    }


def listed_in(job: Job, run: Path, history: EarlierAttempts | None, step: int) -> PrivacyStatement:
    """The job's statement, with the launches before it and all that it plans after `step`."""
    plan, before, attempted, lost = job.plan, [], 0, 0
    if history:
        attempted = evaluations_attempted(history.folder, job.evaluations_taken)
        before = inherited(history, plan, attempted)
        lost = charged_steps(history.attempts, step, plan.noise_block, job.same_streams) - step
    remaining = plan.holdout.evaluations - job.evaluations_taken if plan.holdout else 0
    own = spends_of(
        plan,
        own_counts(before, events_after(plan, plan.steps, lost), attempted + remaining),
        launch=job.launch_id,
        run=before[-1].run if before and history and history.folder == run else job.launch_id,
        name=Path(job.config.train.output_dir).expanduser().resolve().name,
        split=before[-1].split if before else split_of(job.config),
    )
    return job.statement.model_copy(update={"launches": [*before, *own]})


def with_total(statement: PrivacyStatement) -> PrivacyStatement:
    spends = statement.spends_in_total("")
    if not (statement.guaranteed and statement.delta) or len(spends) == len(statement.launches):
        return statement
    return statement.model_copy(update={"total_epsilon": total_epsilon(spends, statement.delta)})


def charge(job: Job, run: Path, taken: Mapping[str, int] | None = None, *, dry: bool = False) -> None:
    """To the budget file, if there is one. The caller holds the run's lock, so earlier launches there have ended."""
    if job.config.privacy.budget_file and not job.round:
        place, history = str(run.resolve()), [one for one in job.statement.launches if one.launch != job.launch_id]
        BudgetFile(job.config.privacy).charge(
            job.own_spends, taken, place=place, ended=lambda entry: entry.place == place, history=history, dry=dry
        )
