"""A tensor in a file, whatever the file's format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from ppdp.errors import ModelError

# PaddleNLP saves bfloat16 as U16.
FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "U16": "<u2"}


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies."""

    path: Path
    place: int | bytes
    """Its offset, or its bytes where the file does not hold them as they are."""
    dtype: str
    shape: tuple[int, ...]
    order: Literal["C", "F"] = "C"

    def mapped(self) -> np.ndarray:
        """The tensor as stored. Only the pages that are touched get read."""
        dtype = FLOAT_TYPES[self.dtype]
        if isinstance(self.place, bytes):
            return np.frombuffer(self.place, dtype).reshape(self.shape, order=self.order)
        try:
            return np.asarray(np.memmap(self.path, dtype, "r", self.place, self.shape, self.order))
        except (OSError, ValueError) as error:
            raise ModelError(f"{self.path} changed or vanished while it was being read; restore it.") from error


def as_float32(stored: np.ndarray) -> np.ndarray:
    """A contiguous copy."""
    if stored.dtype != np.uint16:
        return stored.astype(np.float32, order="C")
    bits = stored.astype(np.uint32, order="C")
    bits <<= 16
    return bits.view(np.float32)
