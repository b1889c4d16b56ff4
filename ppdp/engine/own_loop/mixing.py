"""Refuses a model or loss in which one row's input reaches another row's loss, with or without a gradient.

The model runs again with one row of one input spoilt. No output that changes may be read by another row's loss.
"""

from collections.abc import Callable, Collection

import numpy as np
import paddle
from paddle import Tensor

from ppdp.backend.mesh import Axis
from ppdp.engine.own_loop.nests import map_leaves, tensors_in
from ppdp.engine.own_loop.watching import Entry, Watcher
from ppdp.errors import PrivacyError

_TOLERANCE = 1e-4


class MixingCheck:
    def __init__(self, watcher: Watcher, mp: Axis, reseed: Callable[[], None]) -> None:
        """`reseed` puts the generators in one fixed state, so that dropout repeats."""
        self._watcher, self._mp, self._reseed = watcher, mp, reseed
        self._suspects: dict[tuple[str, int], int] = {}

    def run(self, losses: Tensor, from_loader: Collection[int]) -> tuple[bool, bool]:
        """Gives whether some input was seen to stay in its row, and whether none is left in doubt."""
        rows = losses.shape[0]
        cleared, doubted = False, False
        for row in (0, rows - 1):
            own = np.arange(rows) == row
            read_by_row, read_by_others = (self._outputs_read(losses, chosen) for chosen in (own, ~own))
            for entry in read_by_others:
                before = self._outputs(entry, entry.arguments)
                inputs = [(index, one) for index, one in enumerate(tensors_in(entry.arguments)) if rows in one.shape]
                for index, tensor in inputs:
                    reached = []
                    for axis in np.flatnonzero(np.array(tensor.shape) == rows).tolist():
                        changed = self._changed(entry, before, tensor, _spoilt(tensor, axis, row))
                        reached.append([_meets(changed, read.get(entry, {})) for read in (read_by_row, read_by_others)])
                    itself, others = (self._mp.sum_array(np.array(reached, np.int64)) > 0).T
                    if (itself & ~others).any():
                        cleared = True
                    elif others.any():
                        # An input such as [T] positions may have `rows` elements by chance, but not at two sizes.
                        is_data = id(tensor) in from_loader or (len(read_by_others) == 1 and tensor is inputs[0][1])
                        if is_data or self._suspects.setdefault((entry.name, index), rows) != rows:
                            raise _mixing_error(entry.name)
                        doubted = True
        return cleared, not doubted

    def _outputs_read(self, losses: Tensor, chosen: np.ndarray) -> dict[Entry, dict[int, np.ndarray]]:
        found = self._watcher.backward(losses, chosen * np.linspace(1, 1.7, len(chosen)), lambda *_: None, True)
        return {
            entry: {index: np.abs(_values(grad)) > 0 for index, grad in grads.items()}
            for entry, grads in found.entries.items()
        }

    def _outputs(self, entry: Entry, arguments: tuple) -> list[np.ndarray]:
        self._reseed()
        args, kwargs = map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, arguments)
        with paddle.no_grad():
            return [_values(tensor) for tensor in tensors_in(entry.forward(*args, **kwargs))]

    def _changed(self, entry: Entry, before: list[np.ndarray], tensor: Tensor, spoilt: Tensor) -> dict[int, np.ndarray]:
        try:
            after = self._outputs(entry, map_leaves(lambda leaf: spoilt if leaf is tensor else leaf, entry.arguments))
        except Exception:  # the model may reject the spoilt input, which shows nothing either way
            return {}
        changed = {}
        for index, (old, new) in enumerate(zip(before, after, strict=False)):
            if old.shape == new.shape and (finite := np.isfinite(old)).any():
                noise = _TOLERANCE * np.median(np.abs(old[finite]))
                changed[index] = finite & ~np.isclose(new, old, rtol=_TOLERANCE, atol=noise)
        return changed


def _values(tensor: Tensor) -> np.ndarray:
    return tensor.detach().astype("float32").numpy()


def _meets(changed: dict[int, np.ndarray], read: dict[int, np.ndarray]) -> bool:
    shared = [index for index in read if index in changed and changed[index].shape == read[index].shape]
    return any((changed[index] & read[index]).any() for index in shared)


def _spoilt(tensor: Tensor, axis: int, row: int) -> Tensor:
    """NaN spreads wherever a number is read. Integers swap to values that are surely valid ids."""
    values = _values(tensor) if tensor.dtype == paddle.bfloat16 else tensor.numpy().copy()
    line = np.moveaxis(values, axis, 0)[row : row + 1]
    line[...] = np.nan if tensor.is_floating_point() else np.where(line == 0, values.max(), 0)
    return paddle.to_tensor(values).astype(tensor.dtype)


def _mixing_error(name: str) -> PrivacyError:
    return PrivacyError(
        f"One row's input to {name} changes another row's loss, so clipping cannot bound its influence. Replace "
        "statistics over the batch with nn.LayerNorm or nn.GroupNorm, use no other rows as negatives, check that "
        "attention runs along the positions, and keep the losses in the order of the rows."
    )
