"""Llama's and Qwen2's config.json, which Hugging Face and PaddleNLP write nearly alike."""

from typing import Any

from ppdp.models.architecture import Architecture, RopeScaling
from ppdp.models.config_file import ConfigFile, Format, activation_name, refuse_paddlenlp, standard_sizes
from ppdp.models.spec import ModelSpec


def _read_scaling(config: ConfigFile) -> RopeScaling | None:
    if config.get("rope_scaling_type") is not None:  # PaddleNLP's spelling
        config.require(rope_scaling_type="linear", rope_scaling=None, model_type="llama")
        return RopeScaling("linear", config.positive("rope_scaling_factor", 1.0))
    rope = config.section("rope_parameters" if config.get("rope_parameters") else "rope_scaling")
    rope.require(partial_rotary_factor=1.0)
    key = "rope_type" if "rope_type" in rope.values else "type"
    if not rope.values.keys() - {"rope_theta"} or rope.get(key) == "default":
        return None
    if rope.get(key) == "linear":
        return RopeScaling("linear", rope.positive("factor"))
    if rope.get(key) != "llama3":
        raise rope.unsupported(key, "default, linear or llama3")
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise rope.malformed("high_freq_factor", "above low_freq_factor")
    return RopeScaling("llama3", rope.positive("factor"), low, high, rope.count("original_max_position_embeddings"))


def read_config(config: ConfigFile) -> Architecture:
    # pretraining_tp changes only the order of sums.
    qwen2 = config.get("model_type") == "qwen2"
    config.require(alibi=False, use_long_sequence_strategies=False, rope_interleaved=False, use_mrope=False)
    config.require(partial_rotary_factor=1.0, use_sliding_window=False, dual_chunk_attention_config=None)
    if not qwen2:
        config.require(sliding_window=None)
    layer_types = config.get("layer_types", [])
    if not isinstance(layer_types, list) or any(kind != "full_attention" for kind in layer_types):
        raise config.unsupported("layer_types", "full_attention throughout")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    attention_bias = not qwen2 and config.flag("attention_bias", False)
    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        num_layers=config.count("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=config.count("num_key_value_heads", heads),
        head_dim=config.count("head_dim", max(hidden // heads, 1)),
        intermediate_size=config.count("intermediate_size"),
        max_positions=config.count("max_position_embeddings", 32768 if qwen2 else 2048),
        activation=config.activation("hidden_act", "silu"),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", False),
        init_std=config.positive("initializer_range", 0.02),
        attention_dropout=config.rate("attention_dropout", 0.0),
        qkv_bias=qwen2 or attention_bias,
        attention_output_bias=attention_bias,
        mlp_bias=not qwen2 and config.flag("mlp_bias", False),
        rope_theta=config.section("rope_parameters").positive("rope_theta", config.positive("rope_theta", 10000.0)),
        rope_scaling=_read_scaling(config),
        **config.special_ids(),
    )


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


def write_config(spec: ModelSpec, format: Format) -> dict[str, Any]:
    a, llama = spec.architecture, spec.family == "llama"
    if format == "paddlenlp":
        refuse_paddlenlp(
            {
                "it has no Llama classifier": llama and bool(spec.labels),
                "its Llama has no biases": llama and (a.qkv_bias or a.mlp_bias),
                "its Qwen2 has no rotary scaling": not llama and a.rope_scaling is not None,
                "its gated MLP has only SiLU": a.activation != "silu",
                "its head size is always hidden_size / num_heads": a.attention_size != a.hidden_size,
            }
        )
    task = "ForSequenceClassification" if spec.labels else "ForCausalLM"
    return {
        "model_type": spec.family,
        "architectures": [spec.family.capitalize() + task],
        **standard_sizes(a),
        "num_key_value_heads": a.num_kv_heads,
        "head_dim": a.head_dim,
        "hidden_act": activation_name(a.activation),
        "rms_norm_eps": a.norm_epsilon,
        "attention_dropout": a.attention_dropout,
        "rope_theta": a.rope_theta,
        **_write_scaling(a.rope_scaling, format),
        **({"attention_bias": a.qkv_bias, "mlp_bias": a.mlp_bias} if llama else {}),
    }
