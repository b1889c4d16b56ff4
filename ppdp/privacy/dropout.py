"""Dropout masks that depend on a row's own unit and positions, never on its batch-mates or its padding."""

import numpy as np

from ppdp.privacy.keys import Key, Stream

_LEVELS = 1 << 16
_VALUES_A_BLOCK = 8


def keep_mask(
    key: Key, units: np.ndarray, lengths: np.ndarray, shape: tuple[int, ...], rate: float, first_head: int | None
) -> np.ndarray:
    """Which elements survive, for one dropout site in one step. Rows are unit-major; padding is dropped.

    `shape` is [rows, T, features] or, given this rank's `first_head`, [rows, heads, T, T].
    """
    stream, threshold = Stream(key), min(round(rate * _LEVELS), _LEVELS - 1)
    rows_a_unit = len(lengths) // len(units)
    keep = np.zeros(shape, bool)
    for row, length in enumerate(np.minimum(lengths, shape[-2]).tolist()):  # a classifier's head sees one position
        # Each row owns 2^64 blocks of the stream. Filler has unit -1.
        start = (int(units[row // rows_a_unit]) + 1) << 88 | (row % rows_a_unit) << 64
        if first_head is None:
            draws = stream.read(start, length * shape[2], "<u2").reshape(length, -1)
            np.greater_equal(draws, threshold, out=keep[row, :length])
        else:
            blocks = -(-length * length // _VALUES_A_BLOCK)
            draws = stream.read(start + first_head * blocks, shape[1] * blocks * _VALUES_A_BLOCK, "<u2")
            draws = draws.reshape(shape[1], -1)[:, : length * length].reshape(-1, length, length)
            np.greater_equal(draws, threshold, out=keep[row, :, :length, :length])
    return keep
