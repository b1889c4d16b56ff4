"""What a forward pass needs besides the hidden state."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor

Value = TypeVar("Value")


class KeyValueCache:
    """Each attention layer's keys and values, [rows, kv_heads, positions, head_dim], for the tokens seen so far."""

    def __init__(self, padding: np.ndarray | None = None) -> None:
        self.length = 0
        self.padding = np.zeros(1, np.int64) if padding is None else padding
        """How many tokens at the start of each row only line it up with the longest."""
        self._layers: dict[str, tuple[Tensor, Tensor]] = {}

    def extend(self, site: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if site in self._layers:
            past_keys, past_values = self._layers[site]
            keys, values = paddle.concat([past_keys, keys], axis=2), paddle.concat([past_values, values], axis=2)
        self._layers[site] = keys, values
        return keys, values

    def select(self, rows: np.ndarray) -> None:
        """Goes on with these rows, which may repeat."""
        self.padding, chosen = self.padding[rows], paddle.to_tensor(rows)
        for site, (keys, values) in self._layers.items():
            self._layers[site] = paddle.gather(keys, chosen), paddle.gather(values, chosen)


@dataclass(eq=False)
class Context:
    """One micro-batch's settings. Rows are padded on the right."""

    lengths: np.ndarray | None = None
    """Each row's real length. Causal models do without it, since no position looks to its right."""
    dropout: Callable[[Tensor, float, str, bool], Tensor] | None = None
    """Called as (x, rate, site, per_head). None means no dropout; there is no training flag."""
    adapters: bool = True
    token_types: np.ndarray | Tensor | None = None
    cache: KeyValueCache | None = None
    _constants: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def offset(self) -> int:
        """The position of the first token given."""
        return self.cache.length if self.cache else 0

    def drop(self, x: Tensor, rate: float, site: str, per_head: bool = False) -> Tensor:
        return self.dropout(x, rate, site, per_head) if self.dropout is not None and rate > 0 else x

    def constant(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """A mask or table that is made once and used by every block."""
        if key not in self._constants:
            self._constants[key] = make()
        return self._constants[key]

    def position_ids(self, tokens: Tensor, first: int = 0) -> Tensor:
        """[rows, T] and not [1, T], so that each row has its own gradient."""
        rows, length = tokens.shape
        places = np.tile(first + self.offset + np.arange(length, dtype=np.int64), (rows, 1))
        return paddle.to_tensor(np.maximum(places - self.cache.padding[:, None], 0) if self.cache else places)
