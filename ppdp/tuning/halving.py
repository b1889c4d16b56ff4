"""Successive halving: which settings are tried, and for how long. All of it is fixed before the first step."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ppdp.config.loading import KNOWN_KEYS
from ppdp.errors import ConfigError

MAX_TRIALS = 256
_FREE = (
    "optimizer.",
    "model.",
    "dpo.",
    "privacy.max_grad_norm",
    "privacy.clipping",
    "privacy.max_records",
    "train.seed",
)
"""These leave the units, the holdout, the sample rate, the noise and the number of steps alone."""


def trials_of(tries: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every combination."""
    for key, values in tries.items():
        if key in KNOWN_KEYS and not key.startswith(_FREE):
            raise ConfigError(
                f"{key} cannot be tried, since all trials must share their units, sampling, noise and length. "
                "Try keys of optimizer, model or dpo, the clipping, or train.seed."
            )
        if isinstance(values, str):
            raise ConfigError(f"The values to try for {key} should be a list.")
    if not 2 <= (count := math.prod(map(len, tries.values()))) <= MAX_TRIALS:
        raise ConfigError(f"That makes {count:,} trials. Give from 2 to {MAX_TRIALS}, as in --try KEY=A,B,C.")
    return [dict(zip(tries, values, strict=True)) for values in itertools.product(*tries.values())]


@dataclass(frozen=True)
class Rung:
    """So many trials go on to this step, and are evaluated there."""

    trials: int
    step: int


def rungs_for(trials: int, steps: int, block: int) -> list[Rung]:
    """The better half goes on to twice the step, until one finishes. A rung ends with a noise block."""
    halvings = (trials - 1).bit_length()
    ends = [block * max(round(steps / block / 2**left), 1) for left in range(halvings, 0, -1)] + [steps]
    if any(first >= second for first, second in itertools.pairwise(ends)):
        raise ConfigError(
            f"{steps} steps are too few to halve {trials} trials. Set train.max_steps to {block << halvings} or more, "
            "or try fewer."
        )
    return [Rung(-(-trials // 2**number), end) for number, end in enumerate(ends)]


def total_steps(rungs: Sequence[Rung]) -> int:
    starts = [0, *(rung.step for rung in rungs)]
    return sum(rung.trials * (rung.step - start) for rung, start in zip(rungs, starts, strict=False))
