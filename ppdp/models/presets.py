"""Models that start from random weights."""

from dataclasses import replace

from ppdp.errors import ConfigError
from ppdp.models.architecture import SIZE_LIMITS, Architecture, Family, check_sizes, with_dropout

_BYTE_VOCABULARY = 257


def _dense(hidden: int, layers: int, heads: int, positions: int, vocabulary: int = _BYTE_VOCABULARY) -> Architecture:
    return Architecture(vocabulary, hidden, layers, heads, heads, hidden // heads, 4 * hidden, positions)


def _gpt3(hidden: int, layers: int, heads: int) -> Architecture:
    return with_dropout("gpt", _dense(hidden, layers, heads, positions=2048, vocabulary=50304), 0.1)


_TINY = _dense(hidden=96, layers=4, heads=12, positions=256)
_TINY_LLAMA = replace(
    _TINY,
    num_kv_heads=6,
    intermediate_size=192,
    activation="silu",
    norm_epsilon=1e-6,
    tied=False,
    qkv_bias=False,
    attention_output_bias=False,
    mlp_bias=False,
)

PRESETS: dict[str, tuple[Family, Architecture]] = {
    "gpt-tiny": ("gpt", _TINY),
    "gpt-small": ("gpt", _dense(hidden=256, layers=4, heads=4, positions=1024)),
    "gpt3-125m": ("gpt", _gpt3(hidden=768, layers=12, heads=12)),
    "gpt3-345m": ("gpt", _gpt3(hidden=1024, layers=24, heads=16)),
    "gpt3-1.3b": ("gpt", _gpt3(hidden=2048, layers=24, heads=16)),
    "gpt3-6.7b": ("gpt", _gpt3(hidden=4096, layers=32, heads=32)),
    "gpt3-13b": ("gpt", _gpt3(hidden=5120, layers=40, heads=40)),
    "llama-tiny": ("llama", _TINY_LLAMA),
    "qwen2-tiny": ("qwen2", replace(_TINY_LLAMA, qkv_bias=True, tied=True)),
    "bert-tiny": ("bert", replace(_TINY, activation="gelu", norm_epsilon=1e-12, token_types=2)),
}


def is_preset(name: str) -> bool:
    return name.lower() in PRESETS


def preset(name: str, sizes: dict[str, int], tokenizer_vocab: int | None) -> tuple[Family, Architecture]:
    """The named preset with `sizes` applied. Sizes that are left out keep their proportions."""
    family, base = PRESETS[name.lower()]
    for key in sizes:
        if key not in SIZE_LIMITS:
            raise ConfigError(f"model.sizes.{key} is not a size; choose from {', '.join(SIZE_LIMITS)}.")
    hidden, heads = sizes.get("hidden_size", base.hidden_size), sizes.get("num_heads", base.num_heads)
    if hidden % heads and "head_dim" not in sizes:
        raise ConfigError(f"model.sizes: hidden_size ({hidden}) must be a multiple of num_heads ({heads}).")
    derived: dict = {
        "head_dim": hidden // heads,
        "num_kv_heads": heads if heads % base.group_size else heads // base.group_size,
        "intermediate_size": base.intermediate_size // base.hidden_size * hidden,
    }
    if tokenizer_vocab and base.vocab_size == _BYTE_VOCABULARY:
        derived["vocab_size"] = tokenizer_vocab
    if tokenizer_vocab == _BYTE_VOCABULARY:
        derived["eos_ids"] = (_BYTE_VOCABULARY - 1,)
    derived.update(sizes)
    architecture = replace(base, **derived)
    check_sizes(family, architecture, "model.sizes")
    return family, architecture
