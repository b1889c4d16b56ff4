"""GPT's config.json: Hugging Face's `gpt2` and PaddleNLP's `gpt`."""

from typing import Any

from ppdp.models.architecture import Architecture
from ppdp.models.config_file import ConfigFile, Format, activation_name, refuse_paddlenlp, standard_sizes
from ppdp.models.spec import ModelSpec

_HF_NAMES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "max_position_embeddings": "n_positions",
}


def read_config(config: ConfigFile) -> Architecture:
    # reorder_and_upcast_attn and scale_qk_coeff change only how half precision rounds.
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, normalize_before=True)
    hf = config.get("model_type") == "gpt2"

    def size(key: str, default: int) -> int:
        """Both libraries take either name."""
        return config.count(key if key in config.values else _HF_NAMES[key], default)

    hidden, heads = size("hidden_size", 768), size("num_attention_heads", 12)
    options: dict[str, Any]
    if hf:
        options = {
            "activation": config.activation("activation_function", "gelu_new"),
            "norm_epsilon": config.layer_norm_epsilon("layer_norm_epsilon", 1e-5),
            "tied": config.flag("tie_word_embeddings", True),
            "embedding_dropout": config.rate("embd_pdrop", 0.1),
            "attention_dropout": config.rate("attn_pdrop", 0.1),
            "hidden_dropout": config.rate("resid_pdrop", 0.1),
        }
    else:
        # PaddleNLP's GPT is always tied, and its "gelu" is the tanh form.
        config.require(hidden_activation="gelu", hidden_act="gelu", layer_norm_eps=1e-5)
        options = {
            "embedding_dropout": config.rate("hidden_dropout_prob", 0.1),
            "attention_dropout": config.rate("attention_probs_dropout_prob", 0.1),
            "hidden_dropout": config.rate("hidden_dropout_prob", 0.1),
        }
    return Architecture(
        vocab_size=config.count("vocab_size", 50257 if hf else 50304),
        hidden_size=hidden,
        num_layers=size("num_hidden_layers", 12),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden // heads,
        intermediate_size=size("intermediate_size", 4 * hidden if hf else 3072),
        max_positions=size("max_position_embeddings", 1024 if hf else 512),
        init_std=config.positive("initializer_range", 0.02),
        **options,
        **config.special_ids(),
    )


def write_config(spec: ModelSpec, format: Format) -> dict[str, Any]:
    a = spec.architecture
    if format == "hf":
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2ForSequenceClassification" if spec.labels else "GPT2LMHeadModel"],
            **{_HF_NAMES[key]: value for key, value in standard_sizes(a).items()},
            "activation_function": activation_name(a.activation),
            "layer_norm_epsilon": a.norm_epsilon,
            "embd_pdrop": a.embedding_dropout,
            "attn_pdrop": a.attention_dropout,
            "resid_pdrop": a.hidden_dropout,
        }
    refuse_paddlenlp(
        {
            "its GPT always ties the output projection to the word embedding": not a.tied and not spec.labels,
            "its GPT has only the tanh form of GELU": a.activation != "gelu_tanh",
            "its GPT has a LayerNorm epsilon of 1e-5 only": a.norm_epsilon != 1e-5,
        }
    )
    return {
        "model_type": "gpt",
        "architectures": ["GPTForSequenceClassification" if spec.labels else "GPTForCausalLM"],
        **standard_sizes(a),
        "hidden_activation": "gelu",
        "hidden_dropout_prob": a.hidden_dropout,
        "attention_probs_dropout_prob": a.attention_dropout,
        "fuse_attention_qkv": True,
    }
