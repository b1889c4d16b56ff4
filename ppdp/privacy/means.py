"""Means over units, released with Gaussian noise: a step's metrics, and a holdout's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ppdp.privacy.gaussian import gaussian
from ppdp.privacy.keys import Key

STD = "_std"
"""Ends the name of a released mean's deviation."""


@dataclass(frozen=True)
class BoundedMeans:
    """Guarantees that `noised` is one Gaussian event of that multiplier, if no sum holds a unit twice.

    A unit adds 1 to a count, and each of its values, scaled into [-1, 1], to a sum. So it moves the k coordinates by
    at most sqrt(k). Means are divided by the noised count, never by the true one.
    """

    highest: Mapping[str, float]
    """By name: a public bound. A value is taken to lie between 0 and this."""

    @property
    def size(self) -> int:
        return len(self.highest) + 1

    def sums(self, values: Mapping[str, np.ndarray], count: int) -> np.ndarray:
        """One rank's share. A value that is not a number counts as the highest."""
        shares = (np.asarray(values.get(name, ()), np.float64) / most for name, most in self.highest.items())
        return np.array([count, *((2 * np.clip(np.nan_to_num(one, nan=1), 0, 1) - 1).sum() for one in shares)])

    def deviation(self, noise_multiplier: float) -> float:
        return noise_multiplier * math.sqrt(self.size)

    def noised(self, sums: np.ndarray, key: Key, noise_multiplier: float) -> np.ndarray:
        """The multiplier is in the stream's address: one draw at two scales would give the sums away."""
        stream = key.derive(repr(noise_multiplier))
        return sums + gaussian(stream, (self.size,), ((0, self.size),), self.deviation(noise_multiplier))

    def means(self, noised: np.ndarray, noise_multiplier: float) -> dict[str, float]:
        """Each with the deviation that the noise gives it."""
        count, found = max(noised[0], 1.0), {}
        for (name, most), total in zip(self.highest.items(), noised[1:], strict=True):
            centred = min(max(total / count, -1.0), 1.0)
            found[name] = float(most * (centred + 1) / 2)
            found[name + STD] = float(most / 2 * self.deviation(noise_multiplier) * math.hypot(1, centred) / count)
        return found
