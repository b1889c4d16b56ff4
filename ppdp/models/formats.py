"""Each family's translation to and from other libraries' folders, behind one door."""

from collections.abc import Collection
from typing import Any

from ppdp.errors import ModelError
from ppdp.models.architecture import Architecture, Family, check_sizes
from ppdp.models.bert import config as bert_config
from ppdp.models.bert import names as bert_names
from ppdp.models.config_file import ConfigFile, Format
from ppdp.models.gpt import config as gpt_config
from ppdp.models.gpt import names as gpt_names
from ppdp.models.llama import config as llama_config
from ppdp.models.llama import names as llama_names
from ppdp.models.naming import NameMap
from ppdp.models.spec import ModelSpec

_MODEL_TYPES: dict[str, Family] = {"gpt2": "gpt", "gpt": "gpt", "llama": "llama", "qwen2": "qwen2", "bert": "bert"}
_CONFIGS = {"gpt": gpt_config, "llama": llama_config, "qwen2": llama_config, "bert": bert_config}
_NAMES = {"gpt": gpt_names, "llama": llama_names, "qwen2": llama_names, "bert": bert_names}


def read_architecture(config: ConfigFile) -> tuple[Family, Architecture]:
    family = _MODEL_TYPES.get(str(config.get("model_type")))
    if family is None:
        raise config.unsupported("model_type", f"one of {', '.join(_MODEL_TYPES)}")
    config.require(auto_map=None, add_cross_attention=False, is_encoder_decoder=False, pruned_heads={})
    # PaddleNLP writes a quantization_config for every model, with no algorithm in it.
    quantization = config.section("quantization_config")
    if quantization.values and "weight_quantize_algo" not in quantization.values:
        raise config.unsupported("quantization_config", "left out")
    quantization.require(weight_quantize_algo=None, quant_type=None)
    architecture = _CONFIGS[family].read_config(config)
    check_sizes(family, architecture, config.origin)
    return family, architecture


def write_config(spec: ModelSpec, format: Format) -> dict[str, Any]:
    """config.json's content. Refuses a model that the format cannot represent."""
    if format not in ("paddlenlp", "hf"):
        raise ModelError(f"The format {format!r} is unknown; choose paddlenlp or hf.")
    a = spec.architecture
    config: dict[str, Any] = {
        "vocab_size": a.vocab_size,
        "initializer_range": a.init_std,
        "tie_word_embeddings": a.tied,
        "bos_token_id": a.bos_id,
        "eos_token_id": list(a.eos_ids) if len(a.eos_ids) > 1 else next(iter(a.eos_ids), None),
        "pad_token_id": a.pad_id,
        "torch_dtype" if format == "hf" else "dtype": "float32",
    }
    if spec.labels and spec.causal and a.pad_id is None:
        # Both libraries find a row's last token by the padding id; PaddleNLP's Qwen2 fails without one.
        config["pad_token_id"] = next(iter(a.eos_ids), -1 if format == "paddlenlp" else None)
    if spec.labels:
        config["id2label"] = {str(index): label for index, label in enumerate(spec.labels)}
        config["label2id"] = {label: index for index, label in enumerate(spec.labels)}
    return config | _CONFIGS[spec.family].write_config(spec, format)


def stored_format(config: ConfigFile, stored: Collection[str]) -> Format:
    """Which library wrote a folder, judged by its tensor names where they differ."""
    model_type = config.get("model_type")
    if model_type in ("gpt", "gpt2"):
        paddlenlp = model_type == "gpt"
    elif model_type == "bert":
        paddlenlp = any(".self_attn." in name for name in stored)
    elif "embed_tokens.weight" in stored:  # A backbone saved alone has the same names in both.
        paddlenlp = "fuse_attention_qkv" in config.values or "paddlenlp_version" in config.values
    else:
        paddlenlp = any(name.startswith(f"{model_type}.") for name in stored)
    return "paddlenlp" if paddlenlp else "hf"


def name_map(spec: ModelSpec, format: Format, stored: Collection[str] = ()) -> NameMap:
    """`stored`, the tensor names in a folder, tells which of PaddleNLP's fused layouts it uses."""
    return _NAMES[spec.family].name_map(spec, format, stored)
