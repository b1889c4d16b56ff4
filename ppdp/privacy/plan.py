"""One frozen plan feeds the sampler, the clipper, the noise and the accountant, so they cannot disagree."""

import math
from dataclasses import dataclass

from ppdp.config import PrivacyConfig
from ppdp.config.schema import MAX_STEPS
from ppdp.errors import ConfigError
from ppdp.privacy.accounting import calibrate_noise, compute_epsilon


@dataclass(frozen=True)
class PrivacyPlan:
    units: int
    """The public number of privacy units."""
    batch_size: int
    """Expected units a step, and what the noised sum is divided by."""
    steps: int
    noise_multiplier: float
    max_grad_norm: float
    delta: float
    unit: str = "record"
    enabled: bool = True

    @property
    def sample_rate(self) -> float:
        return self.batch_size / self.units

    @property
    def noise_deviation(self) -> float:
        """Of the noise on each element of the clipped sum."""
        return self.noise_multiplier * self.max_grad_norm

    def epsilon_after(self, steps: int) -> float:
        """Adding or removing one unit changes the law of all `steps` updates by at most (this, delta)."""
        if not self.enabled:
            return math.inf
        return compute_epsilon(self.sample_rate, self.noise_multiplier, steps, self.delta)

    def warnings(self) -> list[str]:
        if not self.enabled:
            return ["Privacy is off: this run gives no guarantee."]
        found = []
        if self.noise_multiplier == 0:
            found.append("The noise multiplier is 0: this run clips, but gives no guarantee (epsilon is infinite).")
        if self.delta * self.units >= 1:
            found.append(f"delta {self.delta:g} is not below 1 / units, so it allows a whole unit to leak. Lower it.")
        return found


def make_plan(privacy: PrivacyConfig, units: int, batch_size: int, steps: int) -> PrivacyPlan:
    """The plan for `units` units (a public figure), with the noise calibrated where the budget is an epsilon."""
    if batch_size > units:
        raise ConfigError(
            f"batch_size {batch_size} is larger than the data, which has {units} units ({privacy.unit}s). "
            f"Set batch_size to {units} or less."
        )
    if steps > MAX_STEPS:
        raise ConfigError(f"The run would take over {MAX_STEPS:,} steps, which is the limit. Plan fewer, larger steps.")
    noise = privacy.noise_multiplier or 0.0
    if privacy.enabled and privacy.target_epsilon is not None:
        noise = calibrate_noise(batch_size / units, steps, privacy.target_epsilon, privacy.delta)
    return PrivacyPlan(
        units=units,
        batch_size=batch_size,
        steps=steps,
        noise_multiplier=noise if privacy.enabled else 0.0,
        max_grad_norm=privacy.max_grad_norm,
        delta=privacy.delta,
        unit=privacy.unit,
        enabled=privacy.enabled,
    )
