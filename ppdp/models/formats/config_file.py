"""A model folder's config.json: the fields that every family reads, and the terms in which each adds its own."""

import json
from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ppdp.errors import ModelError
from ppdp.models.architecture import Architecture
from ppdp.models.formats.inert_keys import is_inert

Format = Literal["paddlenlp", "hf"]

MAX_JSON_BYTES = 2**26
MAX_LABELS = 2**20

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def activation_name(activation: str) -> str:
    return next(name for name, meaning in _ACTIVATIONS.items() if meaning == activation)


def unsupported(key: str, value: Any, supported: str) -> ValueError:
    return ValueError(f"{key} is {value!r:.80}, which ppdp does not implement. Choose a model where it is {supported}")


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise unsupported("it", name, f"one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _small(epsilon: float) -> float:
    if epsilon > 1e-3:
        raise unsupported("it", epsilon, "at most 0.001, the limit of Paddle's LayerNorm")
    return epsilon


Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0, lt=1e30)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Activation = Annotated[str, AfterValidator(_activation)]
LayerNormEpsilon = Annotated[Positive, AfterValidator(_small)]
TokenIds = Annotated[
    Sequence[int],
    BeforeValidator(lambda ids: ids if isinstance(ids, list) else [ids]),
    AfterValidator(lambda ids: tuple(one for one in ids if one >= 0)),  # old configs write -1 for none
]


class Options(BaseModel):
    """A JSON object. A null counts as left out, and keys that are not listed are skipped."""

    model_config = ConfigDict(strict=True, validate_default=True, protected_namespaces=())
    implemented: ClassVar[dict[str, Any]] = {}
    """Options that are refused unless they are left out, or have this one value."""
    if_absent: ClassVar[dict[str, Any]] = {}
    """The value of a key that is left out, where a null means something else."""

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_implemented(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("it should be an object")
        values = {key: value for key, value in (cls.if_absent | values).items() if value is not None}
        for kind in cls.__mro__:
            for key, value in vars(kind).get("implemented", {}).items():
                if values.get(key, value) != value:
                    raise unsupported(key, values[key], "left out" if value is None else json.dumps(value))
        return values


class _NoQuantization(Options):
    implemented: ClassVar = {"weight_quantize_algo": None, "quant_type": None}


def _not_quantized(section: dict[str, Any]) -> dict[str, Any]:
    """PaddleNLP writes this section for every model, with no algorithm in it."""
    if section and "weight_quantize_algo" not in section:
        raise unsupported("it", section, "left out")
    _NoQuantization.model_validate(section)
    return section


class _Labels(Options):
    id2label: dict[str, Any] = Field({})
    num_labels: Annotated[Count, Field(le=MAX_LABELS)] = 2

    @model_validator(mode="after")
    def _numbered(self) -> "_Labels":
        if set(self.id2label) != set(map(str, range(len(self.id2label)))):
            raise ValueError("id2label should be numbered from 0 without gaps")
        return self


class OwnSection(Options):
    """What ppdp adds under `ppdp`, since the other libraries have no word for it."""

    pooling: Literal["mean"] | None = None
    data: dict[str, Any] = {}
    """How training read a row: its fields, template and length."""


class ConfigFile(Options):
    """A family subclasses it for each `model_type`, and names its fields as `Architecture` does, with aliases."""

    implemented: ClassVar = {
        "auto_map": None,
        "add_cross_attention": False,
        "is_encoder_decoder": False,
        "pruned_heads": {},
        "per_layer_config": {},
        "use_bidirectional_attention": False,
        **dict.fromkeys(("use_qk_norm", "qk_layernorm", "parallel_attn", "use_parallel_residual"), False),
        **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), 1),
        **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_chunk_size")),
        **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "no_rope_layers", "num_local_experts")),
    }

    model_type: str
    quantization_config: Annotated[dict[str, Any], AfterValidator(_not_quantized)] = Field({})
    hidden_size: Count = 768
    num_layers: Count = Field(12, alias="num_hidden_layers")
    num_heads: Count = Field(12, alias="num_attention_heads")
    intermediate_size: Count | None = 3072
    max_positions: Count = Field(512, alias="max_position_embeddings")
    init_std: Positive = Field(0.02, alias="initializer_range")
    bos_token_id: TokenIds = Field([])
    eos_ids: TokenIds = Field([], alias="eos_token_id")
    pad_token_id: TokenIds = Field([])
    problem_type: Any = "single_label_classification"
    ppdp: OwnSection = OwnSection()
    labels: tuple[str, ...] | None = None
    """The classes of a sequence classifier; None for any other model."""

    @model_validator(mode="before")
    @classmethod
    def _with_labels(cls, values: dict[str, Any]) -> dict[str, Any]:
        pooled = isinstance(own := values.get("ppdp"), dict) and own.get("pooling")
        if not pooled and "ForSequenceClassification" not in str(values.get("architectures")):
            return values | {"labels": None}
        found = _Labels.model_validate(values)
        names = [str(found.id2label[str(index)]) for index in range(len(found.id2label))]
        return values | {"labels": tuple(names or (f"LABEL_{index}" for index in range(found.num_labels)))}

    @classmethod
    def unknown_keys(cls, values: dict[str, Any]) -> list[str]:
        """Those that are set, and that ppdp neither reads, nor refuses, nor knows to have no effect."""
        known = {key for kind in cls.__mro__ for key in vars(kind).get("implemented", ())}
        for name, field in cls.model_fields.items():
            known.update(getattr(field.validation_alias, "choices", [field.validation_alias or name]))
        return [key for key, value in values.items() if value and key not in known and not is_inert(key)]

    def derived(self) -> dict[str, Any]:
        """The fields of `Architecture` that follow from others."""
        return {}

    def saved_by_paddlenlp(self, tensor_names: Collection[str]) -> bool:
        """Otherwise transformers wrote the folder."""
        return False

    def architecture(self) -> Architecture:
        usual: dict[str, Any] = {
            "num_kv_heads": self.num_heads,
            "head_dim": max(self.hidden_size // self.num_heads, 1),
            "intermediate_size": 4 * self.hidden_size,
            "bos_id": next(iter(self.bos_token_id), None),
            "pad_id": next(iter(self.pad_token_id), None),
        }
        named = self.model_dump(include={field.name for field in fields(Architecture)}, exclude_none=True)
        return Architecture(**usual | named | self.derived())


def refuse_paddlenlp(reasons: dict[str, bool]) -> None:
    """Stop an export that PaddleNLP would load as a different model."""
    for reason, applies in reasons.items():
        if applies:
            raise ModelError(f"PaddleNLP cannot represent this model: {reason}. Export with --format hf.")


def standard_sizes(a: Architecture) -> dict[str, Any]:
    """The sizes under the names that all but Hugging Face's GPT-2 use."""
    return {
        "hidden_size": a.hidden_size,
        "num_hidden_layers": a.num_layers,
        "num_attention_heads": a.num_heads,
        "intermediate_size": a.intermediate_size,
        "max_position_embeddings": a.max_positions,
    }
