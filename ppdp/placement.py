"""Which part of a plain-model parameter a rank holds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Box = tuple[tuple[int, int], ...]
"""A half-open range on each axis of a whole tensor."""
ReadBox = Callable[[str, Box], np.ndarray]
"""Gives one box of the named tensor."""


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def box_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def leading_slices(box: Box) -> tuple[slice, ...]:
    """Where the box's elements lie in a local tensor, whose padding comes after them."""
    return tuple(slice(0, size) for size in box_shape(box))


@dataclass(frozen=True)
class Placement:
    """One parameter on one rank. An axis that mp does not divide is padded with zeros, which stay zero."""

    name: str
    shape: tuple[int, ...]
    """The plain model's shape."""
    split_axis: int | None = None
    """The axis split over mp, or None where every mp peer holds a copy."""
    mp_rank: int = 0
    mp_degree: int = 1
    tied: bool = False
    """Whether both the first and the last pipeline stage hold it."""

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape on this rank, padding included."""
        return tuple(
            -(-size // self.mp_degree) if axis == self.split_axis else size for axis, size in enumerate(self.shape)
        )

    def box(self, rows: tuple[int, int] | None = None) -> Box:
        """The plain parameter's elements that this rank holds, or that `rows` of its local tensor hold."""
        ranges = []
        for axis, (size, local_size) in enumerate(zip(self.shape, self.local_shape, strict=True)):
            start, stop = rows if rows and axis == 0 else (0, local_size)
            offset = self.mp_rank * local_size if axis == self.split_axis else 0
            ranges.append((min(offset + start, size), min(offset + stop, size)))
        return tuple(ranges)
