"""The weights under their stored names. Hugging Face keeps [out, in], PaddleNLP [in, out]."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from ppdp.models.formats.config_file import Format
from ppdp.models.formats.naming import NameMap, Part, separate_qkv

if TYPE_CHECKING:
    from ppdp.models.spec import ModelSpec


def name_map(spec: "ModelSpec", format: Format, stored: Collection[str], interleaved: bool = False) -> NameMap:
    a, transposed = spec.architecture, format == "hf"
    qkv = separate_qkv(a, [f"layers.{{}}.self_attn.{role}_proj" for role in "qkv"], transposed, interleaved)
    gate, expand = Part("layers.{}.mlp.gate_proj", transposed), Part("layers.{}.mlp.up_proj", transposed)
    if format == "paddlenlp" and any(".qkv_proj." in name for name in stored):
        qkv = [Part("layers.{}.self_attn.qkv_proj")]
    if format == "paddlenlp" and any(".gate_up_fused_proj." in name for name in stored):
        size = a.intermediate_size
        gate, expand = (
            Part("layers.{}.mlp.gate_up_fused_proj", False, np.arange(size), first, 2 * size) for first in (0, size)
        )
    return NameMap(
        prefix="model." if format == "hf" else f"{spec.family}.",
        backbone={"embeddings.word": [Part("embed_tokens")], "head.norm": [Part("norm")]},
        block={
            "attention_norm": [Part("layers.{}.input_layernorm")],
            "attention.qkv": qkv,
            "attention.output": [Part("layers.{}.self_attn.o_proj", transposed)],
            "attention.query_norm": [Part("layers.{}.self_attn.q_norm")],
            "attention.key_norm": [Part("layers.{}.self_attn.k_norm")],
            "mlp_norm": [Part("layers.{}.post_attention_layernorm")],
            "mlp.gate": [gate],
            "mlp.expand": [expand],
            "mlp.output": [Part("layers.{}.mlp.down_proj", transposed)],
        },
        heads={
            "head.output": [Part("lm_head", transposed=format == "paddlenlp" and not a.tied)],
            "head.score": [Part("score", transposed)],
        },
        unused=r".*rotary_emb\.inv_freq",
    )
