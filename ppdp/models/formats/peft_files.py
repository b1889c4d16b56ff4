"""Reads a peft adapter's folder: low-rank terms and whole tensors, to lay over a base model."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, ValidationError

from ppdp.errors import ModelError
from ppdp.files import first_problem, read_json
from ppdp.models.formats.config_file import MAX_JSON_BYTES, MAX_LABELS, Count, Options, Positive, unsupported
from ppdp.models.formats.stored_tensor import FLOAT_TYPES, StoredTensor, as_float32
from ppdp.models.formats.weight_files import read_headers

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
OWN_FILE = "ppdp.json"
"""The labels, and how training read a row. peft would warn of them in its own file."""
BASE_FOLDER = "base"
"""Where an export keeps a base that transformers could not find anywhere else."""
WRAPPER = "base_model.model."
Term = tuple[np.ndarray, np.ndarray]
"""[in, rank] and [rank, out]. Their product is added to a weight."""

_TOLD_BY_THE_TENSORS = """
auto_mapping peft_version inference_mode target_modules exclude_modules lora_dropout fan_in_fan_out bias modules_to_save
layers_to_transform layers_pattern rank_pattern megatron_core qalora_group_size eva_config runtime_config unsloth_fixed
"""


class _AdapterFile(Options):
    implemented: ClassVar = {"peft_type": "LORA"}

    base_model_name_or_path: str
    revision: str | None = None
    task_type: Literal["CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION"] | None = None
    r: Count = 8
    lora_alpha: Positive = 8
    use_rslora: bool = False
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    """The other kinds change the base too."""


class _OwnFile(Options):
    labels: list[str] | None = None
    data: dict[str, Any] = Field({})


@dataclass(frozen=True)
class Adapter:
    """With no terms and no tensors, it stands for its base."""

    base: str
    revision: str | None = None
    terms: Mapping[str, tuple[Term, ...]] = field(default_factory=dict)
    """By the stored weight's name."""
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict)
    """Each takes the place of the base's."""
    labels: tuple[str, ...] | None = None
    """Those that ppdp wrote, or else numbers for the classes of its head."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    paths: tuple[Path, ...] = ()


def is_adapter_folder(folder: Path) -> bool:
    return (folder / CONFIG_FILE).exists() and not any(folder.glob("model*.safetensors"))


def read_adapter(folder: Path) -> Adapter:
    config, own = _read_options(folder)
    if not (folder / WEIGHTS_FILE).exists():
        raise ModelError(f"{folder} has no {WEIGHTS_FILE}. Save the adapter again with safe_serialization=True.")
    stored = read_headers([folder / WEIGHTS_FILE]).items()
    tensors = {name.removeprefix(WRAPPER).replace(".base_layer.", "."): tensor for name, tensor in stored}
    terms = {}
    for layer in [match[1] for name in tensors if (match := re.fullmatch(r"(.*)\.lora_A\.weight", name))]:
        pair = [tensors.pop(f"{layer}.lora_{side}.weight", None) for side in "AB"]
        sides = [as_float32(one.mapped()).T for one in pair if one and one.dtype in FLOAT_TYPES and len(one.shape) == 2]
        if len(sides) < 2 or not 0 < (rank := len(sides[1])) == sides[0].shape[1]:
            raise ModelError(f"{folder / WEIGHTS_FILE}: the two halves of {layer:.120} do not fit. Download it again.")
        scale = config.lora_alpha / (math.sqrt(rank) if config.use_rslora else rank)
        terms[f"{layer}.weight"] = ((sides[0] * scale, sides[1]),)
    heads = (
        one.shape for name, one in tensors.items() if re.fullmatch(r"(score|classifier(\.out_proj)?)\.weight", name)
    )
    classes = min(next(heads, ())[:1] or [0]) if config.task_type == "SEQ_CLS" else 0
    labels = tuple(own.labels or (f"LABEL_{number}" for number in range(min(classes, MAX_LABELS)))) or None
    base = str(folder / BASE_FOLDER) if (folder / BASE_FOLDER).is_dir() else config.base_model_name_or_path
    return Adapter(
        base, config.revision, terms, tensors, labels, own.data, (folder / CONFIG_FILE, folder / WEIGHTS_FILE)
    )


def _read_options(folder: Path) -> tuple[_AdapterFile, _OwnFile]:
    values = read_json(folder / CONFIG_FILE, ModelError, MAX_JSON_BYTES) or {}
    known = {*_AdapterFile.model_fields, *_AdapterFile.implemented, *_TOLD_BY_THE_TENSORS.split()}
    try:
        config = _AdapterFile.model_validate(values)
        for key in (key for key, value in values.items() if value and key not in known):
            raise unsupported(key[:80], values[key], "left out")
        return config, _OwnFile.model_validate(read_json(folder / OWN_FILE, ModelError, MAX_JSON_BYTES) or {})
    except ValueError as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else str(error)
        raise ModelError(f"{folder / CONFIG_FILE}: {problem}. Or fold it into its base with peft first.") from None
