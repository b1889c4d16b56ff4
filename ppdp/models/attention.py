"""Multi-head and grouped-query attention, for every family."""

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle
from paddle import Tensor, nn

from ppdp.kernels.plain import as_mask, attention, count_up, split_heads
from ppdp.models.context import Context
from ppdp.models.lora import block_linear, project
from ppdp.models.norms import RMSNorm
from ppdp.models.spec import ModelSpec


class Attention(nn.Layer):
    """Takes its head count from the width of `qkv`'s output, so it also works on a tensor-parallel share."""

    def __init__(self, spec: ModelSpec, site: str, rotary: Callable[[Tensor, Context], Tensor] | None = None) -> None:
        super().__init__()
        a = spec.architecture
        self.site, self.rotary, self.causal = site, rotary, spec.causal
        self.group_size, self.head_dim, self.dropout_rate = a.group_size, a.head_dim, a.attention_dropout
        self.qkv = block_linear(spec, "attention.qkv", a.hidden_size, a.qkv_size, a.qkv_bias)
        self.output = block_linear(spec, "attention.output", a.attention_size, a.hidden_size, a.attention_output_bias)
        self.query_norm, self.key_norm = (
            RMSNorm(a.head_dim, a.norm_epsilon) if a.head_norms else nn.Identity() for _ in range(2)
        )
        self.window = a.sliding_window

    def forward(self, hidden: Tensor, ctx: Context) -> Tensor:
        queries, keys, values = split_heads(project(self.qkv, hidden, ctx), self.group_size, self.head_dim)
        queries, keys = self.query_norm(queries), self.key_norm(keys)
        if self.rotary is not None:
            queries, keys = self.rotary(queries, ctx), self.rotary(keys, ctx)
        if ctx.cache is not None:
            keys, values = ctx.cache.extend(self.site, keys, values)
        mask = ctx.constant(("mask", queries.shape[2], keys.shape[2]), lambda: self._mask(queries, keys, ctx))
        drop = partial(ctx.drop, rate=self.dropout_rate, site=f"{self.site}.weights", per_head=True)
        drops = ctx.dropout is not None and self.dropout_rate > 0
        return project(self.output, attention(queries, keys, values, mask, self.causal, drop if drops else None), ctx)

    def _mask(self, queries: Tensor, keys: Tensor, ctx: Context) -> Tensor | None:
        """An encoder has one also where no row is padded, lest a unit's batch-mates choose its kernel."""
        seen = keys.shape[2]
        if not self.causal and ctx.lengths is not None:
            return as_mask(count_up(seen) >= _by_row(ctx.lengths), keys.dtype)
        padding = ctx.cache.padding if ctx.cache else np.zeros(1)
        if not padding.any() and seen <= (self.window or seen):
            return None
        places = count_up(seen)
        behind = places[-queries.shape[2] :].unsqueeze(1) - places
        unseen = behind >= (self.window or seen)
        if padding.any():  # padding sees itself: softmax needs something
            unseen = unseen | ((places < _by_row(padding)) & (behind != 0))
        return as_mask(unseen.reshape([-1, 1, *behind.shape]), keys.dtype)


def _by_row(counts: np.ndarray) -> Tensor:
    return paddle.to_tensor(np.reshape(counts, (-1, 1, 1, 1)), "int64")
