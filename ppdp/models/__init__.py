"""Plain one-process models, how to split them, and how to read and write their weights.

Paddle is imported only when a model is built, so planning and merging do without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ppdp.models.architecture import Architecture
from ppdp.models.hub import locate
from ppdp.models.presets import is_preset
from ppdp.models.source import ModelSource, load_source
from ppdp.models.spec import Init, Lora, ModelSpec, initial_value, is_trainable, parameter_shapes, shrunken, split_plan

if TYPE_CHECKING:
    from ppdp.models.building import build_model, load_plain_model
    from ppdp.models.transformer import Transformer

__all__ = [
    "Architecture",
    "Init",
    "Lora",
    "ModelSource",
    "ModelSpec",
    "Transformer",
    "build_model",
    "initial_value",
    "is_preset",
    "is_trainable",
    "load_plain_model",
    "load_source",
    "locate",
    "parameter_shapes",
    "shrunken",
    "split_plan",
]


def __getattr__(name: str) -> Any:
    if name in ("Transformer", "build_model", "load_plain_model"):
        return getattr(importlib.import_module("ppdp.models.building"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
