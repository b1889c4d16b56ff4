"""The layers that the families share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from ppdp.kernels.plain import mean_of_rows, select_positions, swiglu
from ppdp.models.attention import Attention
from ppdp.models.context import Context
from ppdp.models.lora import block_linear, project
from ppdp.models.norms import LayerNorm as LayerNorm
from ppdp.models.norms import RMSNorm as RMSNorm  # users' own models import it from here
from ppdp.models.spec import ModelSpec

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate=True),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": paddle.tanh,
}


class VocabProjection(nn.Layer):
    """Logits from a [vocabulary, hidden] table, which is the word embedding's own when `weight` is given."""

    def __init__(self, vocab_size: int, hidden_size: int, weight: Tensor | None = None) -> None:
        super().__init__()
        self.weight = self.create_parameter([vocab_size, hidden_size]) if weight is None else weight

    def forward(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight, transpose_y=True)


class Mlp(nn.Layer):
    """Two linear layers around an activation. A gated one multiplies the activation by a third."""

    def __init__(self, spec: ModelSpec, gated: bool = False) -> None:
        super().__init__()
        a = spec.architecture
        self.activation = ACTIVATIONS[a.activation]
        self.gate = block_linear(spec, "mlp.gate", a.hidden_size, a.intermediate_size, a.mlp_bias) if gated else None
        self.expand = block_linear(spec, "mlp.expand", a.hidden_size, a.intermediate_size, a.mlp_bias)
        self.output = block_linear(spec, "mlp.output", a.intermediate_size, a.hidden_size, a.mlp_bias)

    def forward(self, hidden: Tensor, ctx: Context) -> Tensor:
        inner = project(self.expand, hidden, ctx)
        if self.gate is None:
            return project(self.output, self.activation(inner), ctx)
        gate = project(self.gate, hidden, ctx)
        inner = swiglu(gate, inner) if self.activation is functional.silu else self.activation(gate) * inner
        return project(self.output, inner, ctx)


class PreNormBlock(nn.Layer):
    """Attention, then an MLP, each after a norm and added to the residual stream."""

    def __init__(
        self, spec: ModelSpec, index: int, norm: type[nn.Layer], rotary: Any = None, gated: bool = False
    ) -> None:
        super().__init__()
        a = spec.architecture
        self.site, self.dropout_rate = f"blocks.{index}", a.hidden_dropout
        self.attention_norm = norm(a.hidden_size, a.norm_epsilon)
        self.attention = Attention(spec, f"{self.site}.attention", rotary)
        self.mlp_norm = norm(a.hidden_size, a.norm_epsilon)
        self.mlp = Mlp(spec, gated)

    def forward(self, hidden: Tensor, ctx: Context) -> Tensor:
        attended = self.attention(self.attention_norm(hidden), ctx)
        hidden = hidden + ctx.drop(attended, self.dropout_rate, f"{self.site}.attention")
        return hidden + ctx.drop(self.mlp(self.mlp_norm(hidden), ctx), self.dropout_rate, f"{self.site}.mlp")


class Head(nn.Layer):
    """`features` reduces the last block's output to what is scored, and `forward` turns that into logits."""

    def __init__(self, spec: ModelSpec, norm: nn.Layer | None = None) -> None:
        super().__init__()
        self.pooling, self.norm = spec.pooling, norm or nn.Identity()

    def features(self, hidden: Tensor, positions: np.ndarray | None, ctx: Context) -> Tensor:
        """[rows, K, hidden] at `positions` [rows, K], or at every position. A mean over the row has K = 1."""
        if self.pooling:
            return mean_of_rows(self.norm(hidden), ctx.lengths)
        return self.norm(hidden if positions is None else select_positions(hidden, positions))


class DecoderHead(Head):
    """The final norm, then logits over the vocabulary or, for a classifier, over the labels."""

    def __init__(self, spec: ModelSpec, norm: nn.Layer, word_weight: Tensor) -> None:
        super().__init__(spec, norm)
        a = spec.architecture
        self.classifies = bool(spec.labels)
        if spec.labels:
            self.score = nn.Linear(a.hidden_size, len(spec.labels), bias_attr=False)
        else:
            self.output = VocabProjection(a.vocab_size, a.hidden_size, word_weight if spec.tied else None)

    def forward(self, features: Tensor, ctx: Context) -> Tensor:
        return (self.score if self.classifies else self.output)(features)
