"""The config.json of Llama and its variants, which Hugging Face and PaddleNLP write nearly alike."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import AliasChoices, ConfigDict, Field, model_validator

from ppdp.models.architecture import RopeScaling
from ppdp.models.formats import config_file as terms
from ppdp.models.formats.config_file import Count, Format, Positive, Rate

if TYPE_CHECKING:
    from ppdp.models.spec import ModelSpec


class _Rope(terms.Options):
    model_config = ConfigDict(extra="allow")
    implemented: ClassVar = {"partial_rotary_factor": 1.0}

    kind: Any = Field(default=None, validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None

    @model_validator(mode="after")
    def _complete(self) -> "_Rope":
        self.scaling()
        for key, value in (self.model_extra or {}).items():
            if (key, value) != ("type", self.kind):
                raise terms.unsupported(key, value, "left out")
        return self

    def scaling(self) -> RopeScaling | None:
        low, high, positions = self.low_freq_factor, self.high_freq_factor, self.original_max_position_embeddings
        if self.kind == "default" or not self.model_fields_set - {"rope_theta"}:
            return None
        if self.kind not in ("linear", "llama3"):
            raise terms.unsupported("rope_type", self.kind, "default, linear or llama3")
        if self.factor and self.kind == "linear":
            return RopeScaling("linear", self.factor)
        if self.factor and low and high and high > low and positions:
            return RopeScaling("llama3", self.factor, low, high, positions)
        raise ValueError("it lacks a factor or the original positions, or high_freq_factor is not above the low one")


class _Decoder(terms.ConfigFile):
    # pretraining_tp changes only the order of sums.
    implemented: ClassVar = {
        "is_causal": True,
        "alibi": False,
        "use_long_sequence_strategies": False,
        "rope_interleaved": False,
        "use_mrope": False,
        "partial_rotary_factor": 1.0,
        "use_sliding_window": False,
        "dual_chunk_attention_config": None,
    }

    vocab_size: Count
    hidden_size: Count
    num_layers: Count = Field(alias="num_hidden_layers")
    num_heads: Count = Field(alias="num_attention_heads")
    intermediate_size: Count
    num_kv_heads: Count | None = Field(None, alias="num_key_value_heads")
    head_dim: Count | None = None
    layer_types: list[Literal["full_attention"]] = Field([])
    activation: terms.Activation = Field("silu", alias="hidden_act")
    norm_epsilon: Positive = Field(1e-6, alias="rms_norm_eps")
    tied: bool = Field(False, alias="tie_word_embeddings")
    attention_dropout: Rate = 0.0
    rope_theta: Positive = 10000.0
    rope_parameters: _Rope = _Rope()
    rope_scaling: _Rope = _Rope()
    paddlenlp_mark: Any = Field(None, validation_alias=AliasChoices("fuse_attention_qkv", "paddlenlp_version"))

    def derived(self) -> dict[str, Any]:
        """Versions of transformers differ on which of the two sections wins, so they must agree."""
        given = [rope for rope in (self.rope_parameters, self.rope_scaling) if rope.model_fields_set]
        thetas = {rope.rope_theta for rope in given if rope.rope_theta}
        thetas |= {self.rope_theta} if "rope_theta" in self.model_fields_set else set()
        if len(scalings := {rope.scaling() for rope in given}) > 1:
            raise ValueError("rope_scaling and rope_parameters disagree, and ppdp cannot know which is meant")
        if len(thetas) > 1:
            raise ValueError("rope_theta is given twice, with different values")
        return {"rope_theta": next(iter(thetas), self.rope_theta), "rope_scaling": next(iter(scalings), None)}

    def saved_by_paddlenlp(self, tensor_names: Collection[str]) -> bool:
        if "embed_tokens.weight" in tensor_names:  # A backbone saved alone has the same names in both.
            return self.paddlenlp_mark is not None
        return any(name.startswith(f"{self.model_type}.") for name in tensor_names)


class LlamaFile(_Decoder):
    """As either library writes it. `rope_scaling_type` and its factor are PaddleNLP's spelling."""

    implemented: ClassVar = {"sliding_window": None, "rope_scaling_type": "linear"}

    max_positions: Count = Field(2048, alias="max_position_embeddings")
    qkv_bias: bool = Field(False, alias="attention_bias")
    attention_output_bias: bool = Field(False, alias="attention_bias")
    mlp_bias: bool = False
    rope_scaling_type: str | None = None
    rope_scaling_factor: Positive = 1.0

    def derived(self) -> dict[str, Any]:
        if self.rope_scaling_type and (self.rope_scaling.model_fields_set or self.rope_parameters.scaling()):
            raise terms.unsupported("rope_scaling", "set", "left out beside rope_scaling_type")
        scaling = {"rope_scaling": RopeScaling("linear", self.rope_scaling_factor)} if self.rope_scaling_type else {}
        return super().derived() | scaling


class Qwen2File(_Decoder):
    """As either library writes it."""

    implemented: ClassVar = {"rope_scaling_type": None}

    max_positions: Count = Field(32768, alias="max_position_embeddings")

    def derived(self) -> dict[str, Any]:
        return super().derived() | {"attention_output_bias": False, "mlp_bias": False}


class Qwen3File(Qwen2File):
    """As transformers and PaddleFormers write it."""

    if_absent: ClassVar = {"head_dim": 128, "num_key_value_heads": 32}

    qkv_bias: bool = Field(False, alias="attention_bias")

    def derived(self) -> dict[str, Any]:
        return super().derived() | {"attention_output_bias": self.qkv_bias, "head_norms": True}


class MistralFile(Qwen2File):
    """As transformers writes it."""

    if_absent: ClassVar = {"sliding_window": 4096, "num_key_value_heads": 8}

    max_positions: Count = Field(131072, alias="max_position_embeddings")
    sliding_window: Count | None = None

    def derived(self) -> dict[str, Any]:
        return super().derived() | {"qkv_bias": False}


class Ernie45File(_Decoder):
    """The dense model, as transformers and PaddleFormers write it."""

    implemented: ClassVar = {"sliding_window": None, "hidden_dropout_prob": 0, "use_rmsnorm": True}
    if_absent: ClassVar = {"head_dim": 128, "num_key_value_heads": 2}

    max_positions: Count = Field(131072, alias="max_position_embeddings")
    norm_epsilon: Positive = Field(1e-5, alias="rms_norm_eps")
    tied: bool = Field(True, alias="tie_word_embeddings")
    attention_dropout: Rate = Field(0.0, alias="attention_dropout_prob")
    rope_theta: Positive = 500000.0
    qkv_bias: bool = Field(False, alias="use_bias")

    def derived(self) -> dict[str, Any]:
        return super().derived() | {"attention_output_bias": self.qkv_bias, "mlp_bias": self.qkv_bias}


def _write_scaling(scaling: RopeScaling | None, format: Format) -> dict[str, Any]:
    if scaling is None:
        return {}
    if scaling.kind == "linear" and format == "paddlenlp":
        return {"rope_scaling_type": "linear", "rope_scaling_factor": scaling.factor}
    rope = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "llama3":
        rope |= {
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "original_max_position_embeddings": scaling.original_max_positions,
        }
    return {"rope_scaling": rope}


def write_config(spec: "ModelSpec", format: Format) -> dict[str, Any]:
    a, llama = spec.architecture, spec.family == "llama"
    if format == "paddlenlp":
        terms.refuse_paddlenlp(
            {
                "it has no Llama classifier": llama and bool(spec.labels),
                "its Llama has no biases": llama and (a.qkv_bias or a.mlp_bias),
                "its Qwen2 has no rotary scaling": not llama and a.rope_scaling is not None,
                "its gated MLP has only SiLU": a.activation != "silu",
                "its head size is always hidden_size / num_heads": a.attention_size != a.hidden_size,
            }
        )
    task = "ForSequenceClassification" if spec.labels else "ForCausalLM"
    own: dict[str, dict[str, Any]] = {
        "llama": {"attention_bias": a.qkv_bias, "mlp_bias": a.mlp_bias},
        "qwen3": {"attention_bias": a.qkv_bias},
        "mistral": {"sliding_window": a.sliding_window},
        "ernie4_5": {"use_bias": a.qkv_bias},
    }
    return {
        "model_type": spec.family,
        "architectures": [spec.family.capitalize() + task],
        **terms.standard_sizes(a),
        "num_key_value_heads": a.num_kv_heads,
        "head_dim": a.head_dim,
        "hidden_act": terms.activation_name(a.activation),
        "rms_norm_eps": a.norm_epsilon,
        "attention_dropout_prob" if spec.family == "ernie4_5" else "attention_dropout": a.attention_dropout,
        "rope_theta": a.rope_theta,
        **_write_scaling(a.rope_scaling, format),
        **own.get(spec.family, {}),
    }
