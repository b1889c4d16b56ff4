"""Which rule serves which layer class."""

from paddle import Tensor, nn

from ppdp.backend.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelProjection,
    norm_epsilon,
    padding_id,
)
from ppdp.models.layers import LayerNorm, RMSNorm, VocabProjection
from ppdp.privacy import rules
from ppdp.privacy.rules import Rule
from ppdp.privacy.unit_gradients import UnitGradient


def _embedding(layer: nn.Layer, inputs: Tensor, grad: Tensor) -> dict[str, UnitGradient]:
    return rules.embedding_rule(layer, inputs, grad, padding_id=padding_id(layer))


def _split_embedding(layer: nn.Layer, inputs: Tensor, grad: Tensor) -> dict[str, UnitGradient]:
    return rules.embedding_rule(layer, inputs, grad, first_id=layer.vocab_start_index)


def _layer_norm(layer: nn.Layer, inputs: Tensor, grad: Tensor) -> dict[str, UnitGradient]:
    return rules.layer_norm_rule(layer, inputs, grad, norm_epsilon(layer))


def _rms_norm(layer: nn.Layer, inputs: Tensor, grad: Tensor) -> dict[str, UnitGradient]:
    return rules.rms_norm_rule(layer, inputs, grad, layer.epsilon)


RULES: dict[type, Rule] = {
    nn.Linear: rules.linear_rule,
    ColumnParallelLinear: rules.linear_rule,
    RowParallelLinear: rules.linear_rule,
    nn.Embedding: _embedding,
    VocabParallelEmbedding: _split_embedding,
    LayerNorm: _layer_norm,
    RMSNorm: _rms_norm,
    VocabProjection: rules.projection_rule,
    VocabParallelProjection: rules.projection_rule,
}
"""By exact class: a subclass may compute something else."""
