"""Several runs' spends, as `ppdp budget` and the report show them."""

from pydantic import BaseModel

from ppdp.privacy.spending import Spend, by_run, total_epsilon


class RunTotal(BaseModel):
    """What one run adds, without the history that it took over."""

    name: str
    epsilon: float
    delta: float
    sample_rate: float
    noise_multiplier: float
    events: int
    """Steps, or blocks of them, lost ones too."""
    evaluations: int


class Total(BaseModel):
    """Composed, and added."""

    epsilon: float
    delta: float
    epsilon_added: float
    delta_added: float
    unit: str
    runs: list[RunTotal]

    @classmethod
    def of(cls, spends: list[Spend], delta: float | None = None) -> "Total":
        """By default at the smallest of their deltas."""
        delta = delta or min((spend.delta for spend in spends), default=1e-5)
        epsilon, runs = total_epsilon(spends, delta), list(map(_run_total, by_run(spends)))
        added = {"epsilon_added": sum(run.epsilon for run in runs), "delta_added": sum(run.delta for run in runs)}
        return cls(epsilon=epsilon, delta=delta, unit=spends[0].unit if spends else "unit", runs=runs, **added)


def _run_total(own: list[Spend]) -> RunTotal:
    main = max(own, key=lambda spend: spend.side == "training")
    events, evaluations = (sum(one.count for one in own if one.side == side) for side in ("training", "holdout"))
    terms = main.model_dump(include={"name", "delta", "sample_rate", "noise_multiplier"})
    return RunTotal(**terms, epsilon=total_epsilon(own, main.delta), events=events, evaluations=evaluations)
