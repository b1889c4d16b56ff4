"""BERT's config.json, which Hugging Face and PaddleNLP write nearly alike."""

from typing import Any

from ppdp.models.architecture import Architecture
from ppdp.models.config_file import ConfigFile, Format, activation_name, refuse_paddlenlp, standard_sizes
from ppdp.models.spec import ModelSpec

_MAX_TOKEN_TYPES = 2**16


def read_config(config: ConfigFile) -> Architecture:
    config.require(position_embedding_type="absolute", is_decoder=False, pool_act="tanh", fuse=False)
    hidden, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
    dropout = config.rate("hidden_dropout_prob", 0.1)
    if config.count("type_vocab_size", 2) > _MAX_TOKEN_TYPES:
        raise config.malformed("type_vocab_size", f"at most {_MAX_TOKEN_TYPES}")
    return Architecture(
        vocab_size=config.count("vocab_size", 30522),
        hidden_size=hidden,
        num_layers=config.count("num_hidden_layers", 12),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden // heads,
        intermediate_size=config.count("intermediate_size", 3072),
        max_positions=config.count("max_position_embeddings", 512),
        activation=config.activation("hidden_act", "gelu"),
        norm_epsilon=config.layer_norm_epsilon("layer_norm_eps", 1e-12),
        init_std=config.positive("initializer_range", 0.02),
        embedding_dropout=dropout,
        attention_dropout=config.rate("attention_probs_dropout_prob", 0.1),
        hidden_dropout=dropout,
        classifier_dropout=config.rate("classifier_dropout", dropout),
        token_types=config.count("type_vocab_size", 2),
        **config.special_ids(),
    )


def write_config(spec: ModelSpec, format: Format) -> dict[str, Any]:
    a = spec.architecture
    if format == "paddlenlp":
        refuse_paddlenlp({"its BERT lacks the tanh form of GELU": a.activation == "gelu_tanh"})
    return {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        **standard_sizes(a),
        "type_vocab_size": a.token_types,
        "hidden_act": activation_name(a.activation),
        "layer_norm_eps": a.norm_epsilon,
        "hidden_dropout_prob": a.hidden_dropout,
        "attention_probs_dropout_prob": a.attention_dropout,
        "classifier_dropout": a.classifier_dropout,
        "pad_token_id": a.pad_id or 0,
    }
