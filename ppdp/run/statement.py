"""The one model of privacy.json, and wording for it that never rounds down."""

import math
from collections.abc import Callable
from decimal import ROUND_CEILING, Context
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ppdp.config.schema import MAX_STEPS
from ppdp.errors import CheckpointError
from ppdp.files import Amount, Size, first_problem, jsonable, read_json
from ppdp.privacy.accounting import ACCOUNTANT, compute_epsilon, gaussian_epsilon, rounding_matters
from ppdp.privacy.plan import PrivacyPlan
from ppdp.privacy.spending import Spend, union

PRIVACY_FILE = "privacy.json"


class CorpusStatement(BaseModel):
    """What one of several weighted corpora has spent."""

    units: Size
    sample_rate: Amount
    epsilon: Amount


class HoldoutStatement(BaseModel):
    """What the evaluations of the holdout have spent."""

    fraction: Amount
    noise_multiplier: Amount
    """Of one evaluation, all its sums together."""
    evaluations: Size
    epsilon: Amount


class SearchStatement(BaseModel):
    """The search that a run is a trial of. Its epsilon is for all these steps."""

    trials: Size
    total_steps: Size


class PrivacyStatement(BaseModel):
    """The privacy that a model has spent, and the plan behind it. A run without privacy may leave most of it out."""

    model_config = ConfigDict(extra="allow")

    enabled: bool = True
    epsilon: Amount | None
    epsilon_including_lost_steps: Amount | None = None
    delta: Amount | None = None
    noise_multiplier: Amount | None = None
    sample_rate: Amount | None = None
    steps: Size | None = None
    attempted_steps: Size | None = None
    planned_steps: Size | None = None
    max_grad_norm: Amount | None = None
    unit: str | None = None
    units: Size | None = None
    accountant: str | None = None
    noise_block: Annotated[Size, Field(ge=1)] = 1
    restarted_blocks: Size = 0
    corpora: list[CorpusStatement] = []
    """`sample_rate` and `epsilon` above are the largest of theirs."""
    key_file_used: bool = False
    chosen_among: Size | None = None
    """Where results decided at which step to stop, or which to keep: the steps that `epsilon` is for."""
    concluded: bool = False
    """Whether these weights are the run's outcome, though they have fewer steps than planned."""
    metrics_share: Amount = 0
    holdout: HoldoutStatement | None = None
    """`epsilon` above is the larger of its own and the training side's."""
    search: SearchStatement | None = None
    launches: list[Spend] = []
    """All that was begun for this model, lost steps too. Runs that share history list the same launches."""
    total_epsilon: Amount | None = None
    """For the whole plan together with the earlier runs of the same unit."""
    earlier: list["PrivacyStatement"] = []
    """What the starting model had already spent, oldest first."""

    @classmethod
    def planned(cls, plan: PrivacyPlan, key_file_used: bool, earlier: list["PrivacyStatement"]) -> "PrivacyStatement":
        """For the end of a run that loses no step."""
        epsilon = plan.epsilon_after(plan.steps)
        copied = ["enabled", "delta", "noise_multiplier", "sample_rate", "max_grad_norm", "unit", "units"]
        copied += ["noise_block", "restarted_blocks", *["metrics_share"] * bool(plan.metrics_share)]
        evaluations = plan.holdout.evaluations if plan.holdout else 0
        return (
            cls(
                **{name: getattr(plan, name) for name in copied},
                planned_steps=plan.steps,
                accountant=ACCOUNTANT,
                key_file_used=key_file_used,
                earlier=earlier,
                epsilon=epsilon,
            )
            .after(plan.steps, epsilon, plan.steps, epsilon)
            .by_corpus(plan, lambda one: one.epsilon_after(plan.steps))
            .with_holdout(plan, evaluations, evaluations)
        )

    @classmethod
    def parse(cls, content: dict[str, Any], source: object) -> "PrivacyStatement":
        try:
            return cls.model_validate(content)._corrected()
        except ValidationError as error:
            raise CheckpointError(f"{source} is not valid ({first_problem(error)}). Restore it from a copy.") from None

    @classmethod
    def read(cls, folder: Path) -> "PrivacyStatement | None":
        """None if the folder has none."""
        content = read_json(folder / PRIVACY_FILE)
        return None if content is None else cls.parse(content, folder / PRIVACY_FILE)

    def to_json(self) -> dict[str, Any]:
        return jsonable(self.model_dump(exclude_unset=True))

    def after(self, steps: int, epsilon: float, attempted_steps: int, attempted_epsilon: float) -> "PrivacyStatement":
        figures = {"steps": steps, "epsilon": epsilon, "attempted_steps": attempted_steps}
        return self.model_copy(update={**figures, "epsilon_including_lost_steps": max(epsilon, attempted_epsilon)})

    def by_corpus(self, plan: PrivacyPlan, epsilon_of: Callable[[PrivacyPlan], float]) -> "PrivacyStatement":
        """The statement's own epsilon is that of the highest rate, and bounds the others."""
        highest = math.inf if self.epsilon is None else self.epsilon
        corpora = [
            CorpusStatement(
                units=one.corpora[0].units,
                sample_rate=one.sample_rate,
                epsilon=highest if one.sample_rate == plan.sample_rate else min(epsilon_of(one), highest),
            )
            for one in plan.by_corpus()
        ]
        return self.model_copy(update={"corpora": corpora}) if corpora else self

    def with_holdout(self, plan: PrivacyPlan, evaluations: int, attempted: int) -> "PrivacyStatement":
        """From the training side's statement. No unit is on both sides, so the larger epsilon holds."""
        if plan.holdout is None:
            return self
        fraction, noise = plan.holdout.fraction, plan.holdout.noise_multiplier
        own, of_all = (gaussian_epsilon(noise, count, plan.delta) for count in (evaluations, attempted))
        update = {
            "holdout": HoldoutStatement(
                fraction=fraction, noise_multiplier=noise, evaluations=evaluations, epsilon=own
            ),
            "epsilon": max(self.epsilon or 0, own),
            "epsilon_including_lost_steps": max(self.epsilon_including_lost_steps or 0, own, of_all),
        }
        corpora = [one.model_copy(update={"epsilon": max(one.epsilon, own)}) for one in self.corpora]
        return self.model_copy(update=update | ({"corpora": corpora} if corpora else {}))

    def chosen_in(self, run: "PrivacyStatement") -> "PrivacyStatement":
        """For the step that `run` found best. That choice rests on all of the run's steps."""
        steps, over = run.chosen_among or run.steps or 0, {"concluded": not run.unfinished}
        if steps <= (self.chosen_among or self.steps or 0):
            return self.model_copy(update=over)
        parts = {name: getattr(run, name) for name in ("corpora", "holdout") if getattr(run, name)}
        return self.model_copy(update={"chosen_among": steps, "epsilon": run.epsilon, **over, **parts})

    @property
    def guaranteed(self) -> bool:
        bounded = self.epsilon is not None and math.isfinite(self.epsilon) and self.delta is not None
        return self.enabled and self.noise_multiplier != 0 and bounded

    @property
    def epsilon_of_all_steps(self) -> float:
        return max(self.epsilon or 0.0, self.epsilon_including_lost_steps or 0.0) if self.guaranteed else math.inf

    @property
    def lost_steps_cost(self) -> bool:
        return self.guaranteed and self.epsilon_of_all_steps > (self.epsilon or 0)

    @property
    def unfinished(self) -> bool:
        return self.steps is not None and not self.concluded and self.steps < (self.planned_steps or 0)

    def ancestors(self) -> list["PrivacyStatement"]:
        """Each model that training started from, once, whether `earlier` lists it directly or inside another."""
        listed = set(map(repr, self.earlier))
        nested = [older for parent in self.earlier for older in parent.ancestors() if repr(older) not in listed]
        return [*nested, *self.earlier]

    def lineage(self) -> list["PrivacyStatement"]:
        """What a run that starts from this model lists as `earlier`."""
        return [*self.earlier, PrivacyStatement(**self.model_dump(exclude={"earlier"}, exclude_unset=True))]

    def summary(self) -> str:
        if not self.guaranteed:
            return "NO privacy guarantee (epsilon inf)"
        text = f"epsilon {round_up(self.epsilon)} at delta {round_up(self.delta)} for each {self.unit or 'unit'}"
        if self.lost_steps_cost:
            text += f"; {round_up(self.epsilon_including_lost_steps)} counting every step that the run began"
        return text

    def headline(self) -> str:
        if self.total_epsilon is None or not self.guaranteed:
            return self.summary()
        return f"epsilon {round_up(self.total_epsilon)} in total with the starting model's; this run: {self.summary()}"

    def spends(self, origin: str) -> list[Spend]:
        """A statement from before launches were listed counts as one of its own, named for its `origin`."""
        if self.launches:
            return self.launches
        block, steps = self.noise_block, max(self.attempted_steps or 0, self.steps or 0)
        terms = {
            "sample_rate": min((self.sample_rate or 1) * block, 1),
            "count": -(-steps // block) + self.restarted_blocks,
        }
        known = self.guaranteed and self.sample_rate and steps
        terms |= {"noise_multiplier": self.noise_multiplier or 0} if known else {"noise_multiplier": 0, "count": 1}
        names = {"launch": origin, "run": origin, "name": Path(origin).name, "unit": self.unit or "record"}
        try:
            return [Spend.model_validate(names | terms | {"delta": self.delta or 1e-5})]
        except ValidationError as error:
            raise CheckpointError(f"The privacy record of {origin} is not valid ({first_problem(error)}).") from None

    def spends_in_total(self, origin: str) -> list[Spend]:
        """Its own, and those of each earlier run that has a guarantee for the same unit."""
        earlier = [one for one in self.ancestors() if one.guaranteed and one.unit == self.unit]
        named = (one.spends(f"{origin}/earlier run {number}") for number, one in enumerate(earlier, 1))
        return union(*named, self.spends(origin))

    def _corrected(self) -> "PrivacyStatement":
        """Release 0.1.0 could understate epsilon at a very small delta, so such a figure is worked out again."""
        update: dict[str, Any] = {"earlier": [one._corrected() for one in self.earlier]} if self.earlier else {}
        rate, noise, delta = self.sample_rate or 0, self.noise_multiplier or 0, self.delta or 0
        if self.guaranteed and self.noise_block == 1 and 0 < rate <= 1 and noise <= 1e6 and delta:
            for name, steps in (("epsilon", self.steps), ("epsilon_including_lost_steps", self.attempted_steps)):
                if steps and steps <= 100 * MAX_STEPS and rounding_matters(steps, delta):
                    update[name] = max(getattr(self, name) or 0, compute_epsilon(rate, noise, steps, delta))
        return self.model_copy(update=update)


def round_up(value: float | None) -> str:
    """To four significant digits. None stands for no bound."""
    return (
        f"{float(Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(value))):g}"
        if value is not None
        else "inf"
    )
