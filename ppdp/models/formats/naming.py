"""The terms in which a family says where its weights lie in another library's files."""

from dataclasses import dataclass, replace

import numpy as np

from ppdp.models.architecture import Architecture


@dataclass(frozen=True, eq=False)
class Part:
    """A stored layer or tensor that holds a plain one, or some of its columns (its last axis)."""

    name: str
    transposed: bool = False
    plain_columns: np.ndarray | None = None
    """The plain columns that it holds, in stored order; None if it is the plain tensor as it stands."""
    first_column: int = 0
    width: int | None = None
    """Where those start in, and the width of, a stored tensor that holds other columns too."""

    def columns(self, plain: np.ndarray) -> np.ndarray:
        return plain if self.plain_columns is None else plain[..., self.plain_columns]

    def stored(self, plain: np.ndarray) -> np.ndarray:
        return self.columns(plain).T if self.transposed else self.columns(plain)

    def stored_shape(self, plain_shape: tuple[int, ...]) -> tuple[int, ...]:
        width = plain_shape[-1] if self.plain_columns is None else self.width or len(self.plain_columns)
        shape = (*plain_shape[:-1], width)
        return shape[::-1] if self.transposed else shape


@dataclass(frozen=True)
class NameMap:
    """Stored layers by plain layer name. In `block`, {} stands for the block's number."""

    prefix: str
    """What precedes the names in `backbone` and `block`, unless the backbone was saved alone."""
    backbone: dict[str, list[Part]]
    block: dict[str, list[Part]]
    heads: dict[str, list[Part]]
    unused: str
    """A pattern for stored tensors that are rightly left over: constant buffers and pretraining heads."""

    def with_pooling(self, pooling: str | None) -> "NameMap":
        """A head that reads a mean has its own name, so that no other library takes it for one that reads a token."""
        heads = {
            layer: [replace(part, name=f"{pooling}_{part.name}") for part in parts] if layer != "head.output" else parts
            for layer, parts in self.heads.items()
        }
        return replace(self, heads=heads) if pooling else self

    def parts(self, parameter: str) -> list[Part]:
        """The stored tensors that hold a parameter of the model without LoRA."""
        layer, _, kind = parameter.rpartition(".")
        number, prefix = "", self.prefix
        if layer.startswith("blocks."):
            _, number, inner = layer.split(".", 2)
            parts = self.block[inner]
        elif layer in self.heads:
            parts, prefix = self.heads[layer], ""
        else:
            parts = self.backbone[layer]
        return [replace(part, name=f"{prefix}{part.name.format(number)}.{kind}") for part in parts]


def qkv_columns(a: Architecture) -> list[np.ndarray]:
    """Where the queries, the keys and the values lie in the plain fused projection."""
    columns = np.arange(a.qkv_size).reshape(a.num_kv_heads, a.group_size + 2, a.head_dim)
    return [columns[:, :-2].ravel(), columns[:, -2].ravel(), columns[:, -1].ravel()]


def separate_qkv(a: Architecture, names: list[str], transposed: bool = False, interleaved: bool = False) -> list[Part]:
    """An `interleaved` rotation turns neighbours together. That is ppdp's own, on a head's columns reordered."""
    roles = qkv_columns(a)
    if interleaved:
        roles[:2] = [columns.reshape(-1, 2, a.head_dim // 2).swapaxes(1, 2).ravel() for columns in roles[:2]]
    return [Part(name, transposed, columns) for name, columns in zip(names, roles, strict=True)]
