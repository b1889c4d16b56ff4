"""The terms in which a family lists its layers and says how tensor parallelism splits them."""

from dataclasses import dataclass
from typing import Literal

Split = Literal["column", "row", "vocab"]


@dataclass(frozen=True)
class LayerPlan:
    """One layer that holds parameters. A linear weight is [in, out]; a table is [entries, hidden]."""

    kind: Literal["linear", "table", "norm"]
    shape: tuple[int, ...]
    bias: bool = False
    split: Split | None = None


@dataclass(frozen=True)
class ModelPlan:
    """A model's layers, by their names under `embeddings`, each of `blocks`, and `head`."""

    embeddings: dict[str, LayerPlan]
    block: dict[str, LayerPlan]
    head: dict[str, LayerPlan]
