"""Poisson sampling, and uniform choices within a unit."""

import math

import numpy as np

from ppdp.privacy.keys import Key, Stream


def poisson_sample(key: Key, units: int, sample_rate: float) -> np.ndarray:
    """Sorted ids. Each of `units` joins independently with probability `sample_rate`.

    The gaps between members are geometric, so the time taken follows the batch and not the data set.
    """
    if sample_rate >= 1:
        return np.arange(units, dtype=np.int64)
    stream = Stream(key)
    blocks_a_round = int(units * sample_rate * 0.6) + 8
    rounds: list[np.ndarray] = []
    last = -1
    while last < units:
        words = stream.read(len(rounds) * blocks_a_round, 2 * blocks_a_round, "<u8")
        uniform = ((words >> np.uint64(11)) + 1.0) * 2.0**-53
        gaps = np.minimum(np.log(uniform) / math.log1p(-sample_rate), units).astype(np.int64) + 1
        rounds.append(last + np.cumsum(gaps))
        last = int(rounds[-1][-1])
    members = np.concatenate(rounds)
    return members[members < units]


def uniform_below(key: Key, bound: int) -> int:
    """A draw from range(bound). With 256 bits, the remainder's bias is out of reach."""
    return int.from_bytes(key.secret, "little") % bound
