"""BERT's layers, and how tensor parallelism splits them."""

from ppdp.models.architecture import Architecture
from ppdp.models.plan import LayerPlan, ModelPlan


def model_plan(a: Architecture, classes: int | None) -> ModelPlan:
    assert classes, "ModelSpec refuses a BERT without labels"
    norm = LayerPlan("norm", (a.hidden_size,), bias=True)
    return ModelPlan(
        embeddings={
            "word": LayerPlan("table", (a.vocab_size, a.hidden_size), split="vocab"),
            "position": LayerPlan("table", (a.max_positions, a.hidden_size)),
            "token_type": LayerPlan("table", (a.token_types, a.hidden_size)),
            "norm": norm,
        },
        block={
            "attention.qkv": LayerPlan("linear", (a.hidden_size, a.qkv_size), a.qkv_bias, "column"),
            "attention.output": LayerPlan("linear", (a.attention_size, a.hidden_size), a.attention_output_bias, "row"),
            "attention_norm": norm,
            "mlp.expand": LayerPlan("linear", (a.hidden_size, a.intermediate_size), a.mlp_bias, "column"),
            "mlp.output": LayerPlan("linear", (a.intermediate_size, a.hidden_size), a.mlp_bias, "row"),
            "mlp_norm": norm,
        },
        head={
            "pooler": LayerPlan("linear", (a.hidden_size, a.hidden_size), bias=True),
            "classifier": LayerPlan("linear", (a.hidden_size, classes), bias=True),
        },
    )
