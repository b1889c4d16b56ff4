"""Llama's layers, and how tensor parallelism splits them."""

from ppdp.models.architecture import Architecture
from ppdp.models.plan import LayerPlan, ModelPlan


def model_plan(a: Architecture, classes: int | None) -> ModelPlan:
    norm = LayerPlan("norm", (a.hidden_size,))
    words = LayerPlan("table", (a.vocab_size, a.hidden_size), split="vocab")
    output = {"score": LayerPlan("linear", (a.hidden_size, classes))} if classes else {"output": words}
    return ModelPlan(
        embeddings={"word": words},
        block={
            "attention_norm": norm,
            "attention.qkv": LayerPlan("linear", (a.hidden_size, a.qkv_size), a.qkv_bias, "column"),
            "attention.output": LayerPlan("linear", (a.attention_size, a.hidden_size), a.attention_output_bias, "row"),
            "mlp_norm": norm,
            "mlp.gate": LayerPlan("linear", (a.hidden_size, a.intermediate_size), a.mlp_bias, "column"),
            "mlp.expand": LayerPlan("linear", (a.hidden_size, a.intermediate_size), a.mlp_bias, "column"),
            "mlp.output": LayerPlan("linear", (a.intermediate_size, a.hidden_size), a.mlp_bias, "row"),
        },
        head={"norm": norm, **output},
    )
