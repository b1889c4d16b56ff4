"""Epsilon of the Poisson-sampled Gaussian mechanism, when one unit is added or removed, by `dp-accounting`'s PLD."""

import functools
import logging
import math
from typing import Any

from ppdp.errors import ConfigError

ACCOUNTANT = "pld"
MIN_NOISE_MULTIPLIER = 1e-3
"""Below this no finite epsilon is claimed."""
MAX_NOISE_MULTIPLIER = 1e4
_FINEST_GRID = 1e-4  # the library's default


def _grid(sample_rate: float, noise_multiplier: float, steps: int) -> float:
    """The spacing of privacy losses. Any spacing rounds epsilon up; a fortieth of one step's spread adds about 0.01%.

    It is coarser still where epsilon is in the hundreds, and a fine one would need gigabytes.
    """
    variance = min(sample_rate**2 * math.expm1(min(noise_multiplier**-2, 700)), sample_rate / noise_multiplier**2)
    largest_loss = (1 + 20 * noise_multiplier) / (2 * noise_multiplier**2)
    spacing = max(min(math.sqrt(variance) / 40, 4e-3), max(largest_loss, 20 * math.sqrt(steps * variance)) / 200_000)
    return _FINEST_GRID * 2 ** max(0, math.floor(math.log2(spacing / _FINEST_GRID)))


@functools.lru_cache(maxsize=4)
def _one_step(sample_rate: float, noise_multiplier: float, grid: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution  # slow to import, and only rank 0 needs it

    return privacy_loss_distribution.from_gaussian_mechanism(
        noise_multiplier, sampling_prob=sample_rate, value_discretization_interval=grid
    )


@functools.lru_cache(maxsize=256)
def compute_epsilon(sample_rate: float, noise_multiplier: float, steps: int, delta: float) -> float:
    """An upper bound on epsilon after `steps` steps."""
    if steps == 0:
        return 0.0
    if noise_multiplier < MIN_NOISE_MULTIPLIER:
        return math.inf
    one_step = _one_step(sample_rate, noise_multiplier, _grid(sample_rate, noise_multiplier, steps))
    return float(_composed(one_step, steps).get_epsilon_for_delta(delta))


def _composed(one_step: Any, steps: int) -> Any:
    """In two levels where steps are many: the library raises a small table's size to their power, in exact integers."""
    if steps <= 100_000:
        return one_step.self_compose(steps)
    thousands, rest = divmod(steps, 1000)
    composed = one_step.self_compose(1000).self_compose(thousands)
    return composed.compose(one_step.self_compose(rest)) if rest else composed


@functools.lru_cache(maxsize=16)
def calibrate_noise(sample_rate: float, steps: int, target_epsilon: float, delta: float) -> float:
    """The noise multiplier that spends at most `target_epsilon`, within 0.05% of the least that does."""
    from scipy.optimize import brentq

    within_budget = []

    def overspend(log_noise: float) -> float:
        noise = float(f"{math.exp(log_noise):.6g}")
        epsilon = compute_epsilon(sample_rate, noise, steps, delta)
        if epsilon <= target_epsilon:
            within_budget.append(noise)
        return math.log(min(max(epsilon, 1e-12), 1e12) / target_epsilon)

    start = math.log(_rough_noise(sample_rate, steps, target_epsilon, delta))
    stride = 0.15 if overspend(start) > 0 else -0.15
    while (overspend(start + stride) > 0) == (stride > 0):
        start, stride = start + stride, stride * 1.5
        if start > math.log(MAX_NOISE_MULTIPLIER):
            raise ConfigError(
                f"No noise reaches epsilon {target_epsilon:g} at delta {delta:g} in {steps} steps. "
                "Raise privacy.target_epsilon or privacy.delta."
            )
    brentq(overspend, start, start + stride, xtol=2e-4)
    return min(within_budget)


def _rough_noise(sample_rate: float, steps: int, target_epsilon: float, delta: float) -> float:
    """A starting point from the Rényi accountant, which is quicker and looser."""
    import dp_accounting as dp

    low, high = 0.1, MAX_NOISE_MULTIPLIER
    orders = [2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256]
    logging.getLogger("absl").setLevel(logging.ERROR)
    for _ in range(12):
        middle = math.sqrt(low * high)
        event = dp.PoissonSampledDpEvent(sample_rate, dp.GaussianDpEvent(middle))
        epsilon = dp.rdp.RdpAccountant(orders).compose(event, steps).get_epsilon(delta)
        low, high = (middle, high) if epsilon > target_epsilon else (low, middle)
    return high
