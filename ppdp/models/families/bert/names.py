"""The weights under their stored names. Hugging Face keeps [out, in], PaddleNLP [in, out]."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from ppdp.models.formats.config_file import Format
from ppdp.models.formats.naming import NameMap, Part, separate_qkv

if TYPE_CHECKING:
    from ppdp.models.spec import ModelSpec


def name_map(spec: "ModelSpec", format: Format, stored: Collection[str]) -> NameMap:
    a, transposed = spec.architecture, format == "hf"
    if format == "hf":
        layer = "encoder.layer.{}"
        roles = [f"{layer}.attention.self.{role}" for role in ("query", "key", "value")]
        block = {
            "attention.qkv": separate_qkv(a, roles, transposed),
            "attention.output": [Part(f"{layer}.attention.output.dense", transposed)],
            "attention_norm": [Part(f"{layer}.attention.output.LayerNorm")],
            "mlp.expand": [Part(f"{layer}.intermediate.dense", transposed)],
            "mlp.output": [Part(f"{layer}.output.dense", transposed)],
            "mlp_norm": [Part(f"{layer}.output.LayerNorm")],
        }
    else:
        layer = "encoder.layers.{}"
        block = {
            "attention.qkv": separate_qkv(a, [f"{layer}.self_attn.{role}_proj" for role in "qkv"]),
            "attention.output": [Part(f"{layer}.self_attn.out_proj")],
            "attention_norm": [Part(f"{layer}.norm1")],
            "mlp.expand": [Part(f"{layer}.linear1")],
            "mlp.output": [Part(f"{layer}.linear2")],
            "mlp_norm": [Part(f"{layer}.norm2")],
        }
    return NameMap(
        prefix=f"{spec.family}.",
        backbone={
            "embeddings.word": [Part("embeddings.word_embeddings")],
            "embeddings.position": [Part("embeddings.position_embeddings")],
            "embeddings.token_type": [Part("embeddings.token_type_embeddings")],
            "embeddings.task_type": [Part("embeddings.task_type_embeddings")],
            "embeddings.norm": [Part("embeddings.LayerNorm" if format == "hf" else "embeddings.layer_norm")],
            "head.pooler": [Part("pooler.dense", transposed)],
        },
        block=block,
        heads={"head.classifier": [Part("classifier", transposed)]},
        unused=r"cls\.(predictions|seq_relationship)\..*|(\w+\.)?embeddings\.(position_ids|token_type_ids)",
    )


def roberta_names(spec: "ModelSpec", format: Format, stored: Collection[str]) -> NameMap:
    """Its classifier has a dense layer of its own, in the place of the backbone's pooler."""
    heads = {"head.pooler": [Part("classifier.dense", True)], "head.classifier": [Part("classifier.out_proj", True)]}
    names = name_map(spec, format, stored)
    return replace(names, prefix="roberta.", heads=heads, unused=rf"{names.unused}|lm_head\..*|(roberta\.)?pooler\..*")


def distilbert_names(spec: "ModelSpec", format: Format, stored: Collection[str]) -> NameMap:
    names, layer = name_map(spec, format, stored), "transformer.layer.{}"
    block = {
        "attention.qkv": separate_qkv(spec.architecture, [f"{layer}.attention.{role}_lin" for role in "qkv"], True),
        "attention.output": [Part(f"{layer}.attention.out_lin", True)],
        "attention_norm": [Part(f"{layer}.sa_layer_norm")],
        "mlp.expand": [Part(f"{layer}.ffn.lin1", True)],
        "mlp.output": [Part(f"{layer}.ffn.lin2", True)],
        "mlp_norm": [Part(f"{layer}.output_layer_norm")],
    }
    heads = {**names.heads, "head.pooler": [Part("pre_classifier", True)]}
    return replace(
        names, block=block, heads=heads, unused=rf"{names.unused}|vocab_(transform|layer_norm|projector)\..*"
    )
