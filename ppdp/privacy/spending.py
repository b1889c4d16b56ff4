"""What several runs on the same people spend together."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ppdp.errors import PrivacyError
from ppdp.privacy.accounting import Terms, composed_deltas, composed_epsilon

_MOST_SPLITS = 3
"""Each doubles the accountant's work. Further ones count with both of their sides."""


class Spend(BaseModel):
    """The Gaussian events of one launch, on one side of its holdout. Whatever rests on that launch lists it too."""

    model_config = ConfigDict(frozen=True)

    launch: str
    run: str
    """The same for the launches that resume each other in one folder."""
    name: str
    unit: str
    delta: Annotated[float, Field(gt=0, lt=1)]
    side: Literal["training", "holdout"] = "training"
    split: str | None = None
    """Equal where holdouts are certain to hold the same units."""
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    noise_multiplier: Annotated[float, Field(ge=0, le=1e12)]
    count: Annotated[int, Field(ge=0, le=10**10)]

    @property
    def key(self) -> tuple[str, str]:
        return self.launch, self.side

    def times(self, count: int) -> "Spend":
        return self.model_copy(update={"count": count})


def union(*lists: Iterable[Spend]) -> list[Spend]:
    """Shared history counts once, as far as anyone saw it go."""
    found: dict[tuple[str, str], Spend] = {}
    for spend in itertools.chain(*lists):
        if spend.key not in found or spend.count > found[spend.key].count:
            found[spend.key] = spend
    return list(found.values())


def _cases(spends: Sequence[Spend]) -> list[list[Terms]]:
    """The events that one unit may meet. It is on one side of each split."""
    if len(units := sorted({spend.unit for spend in spends})) > 1:
        raise PrivacyError(
            f"A guarantee for each {units[0]} says nothing for a {units[1]}, so the two cannot be totalled. "
            "Keep the runs of each privacy.unit apart."
        )
    splits = sorted({spend.split for spend in spends if spend.split})[:_MOST_SPLITS]
    cases = []
    for sides in itertools.product(("training", "holdout"), repeat=len(splits)):
        side_of: dict[str | None, str] = dict(zip(splits, sides, strict=True))
        met = [one for one in spends if side_of.get(one.split, one.side) == one.side]
        cases.append([(one.sample_rate, one.noise_multiplier, one.count) for one in met])
    return cases


def total_epsilon(spends: Sequence[Spend], delta: float) -> float:
    """Assumes that no run's sample rate, noise or length was chosen from another's results. All else may have been."""
    return max(composed_epsilon(events, delta) for events in _cases(spends))


def by_run(spends: Iterable[Spend]) -> list[list[Spend]]:
    runs = defaultdict(list)
    for spend in spends:
        runs[spend.run].append(spend)
    return [own for own in runs.values() if any(one.count for one in own)]


def hit_rates(spends: Sequence[Spend], epsilon: float, delta: float, false_alarms: np.ndarray) -> np.ndarray:
    """At most how often any test finds that a unit was used, when it says so of an unused one at these rates.

    Each pair of epsilon and delta that holds gives a bound (Kairouz et al. 2015). `spends` give many more pairs.
    """
    epsilons = np.linspace(0, min(epsilon, 20), 81)
    deltas = np.max([composed_deltas(one, list(epsilons)) for one in _cases(spends)], 0) if spends else np.ones(81)
    factors, deltas = np.exp([*epsilons, min(epsilon, 700)])[:, None], np.array([*deltas, delta])[:, None]
    bounds = np.minimum(factors * false_alarms + deltas, 1 - (1 - deltas - false_alarms) / factors)
    return np.minimum(bounds.min(0), 1) if math.isfinite(epsilon) else np.ones_like(false_alarms)
