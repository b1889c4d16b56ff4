"""Operations with a backward of their own. Rearrangements are row gathers both ways, since Paddle's CPU transpose
and split are far slower.

No backward here writes to its incoming gradient, which the engine may have captured.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.nn import functional


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(order.size, dtype=order.dtype)
    return inverse


# A micro-batch uses one entry of each cache, in every block; the rest serve a pipeline's other micro-batches.
@lru_cache(maxsize=16)
def _split_orders(rows: int, length: int, kv_heads: int, group: int, device: str) -> tuple[Tensor, ...]:
    slots = np.arange(rows * length * kv_heads * (group + 2), dtype=np.int32).reshape(rows, length, kv_heads, -1)
    slots = slots.transpose(0, 2, 3, 1)
    orders = [slots[:, :, :group].ravel(), slots[:, :, group].ravel(), slots[:, :, group + 1].ravel()]
    return tuple(paddle.to_tensor(order) for order in (*orders, _inverse(np.concatenate(orders))))


@lru_cache(maxsize=16)
def _merge_orders(rows: int, heads: int, length: int, device: str) -> tuple[Tensor, Tensor]:
    order = np.arange(rows * heads * length, dtype=np.int32).reshape(rows, heads, length).transpose(0, 2, 1).ravel()
    return paddle.to_tensor(order), paddle.to_tensor(_inverse(order))


@lru_cache(maxsize=32)
def _swap_order(halves: int, device: str) -> Tensor:
    return paddle.to_tensor(np.arange(halves, dtype=np.int32) ^ 1)


class _SplitHeads(PyLayer):
    @staticmethod
    def forward(ctx: Any, fused: Tensor, group: int, head_dim: int) -> tuple[Tensor, ...]:
        rows, length, width = ctx.shape = fused.shape
        *orders, ctx.inverse = _split_orders(rows, length, width // ((group + 2) * head_dim), group, str(fused.place))
        flat = fused.reshape([-1, head_dim])
        return tuple(paddle.gather(flat, order).reshape([rows, -1, length, head_dim]) for order in orders)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        flat = paddle.concat([gradient.reshape([-1, gradient.shape[-1]]) for gradient in gradients])
        return paddle.gather(flat, ctx.inverse).reshape(ctx.shape)


class _MergeHeads(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        rows, heads, length, head_dim = ctx.shape = x.shape
        order, ctx.inverse = _merge_orders(rows, heads, length, str(x.place))
        return paddle.gather(x.reshape([-1, head_dim]), order).reshape([rows, length, heads * head_dim])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return paddle.gather(gradient.reshape([-1, ctx.shape[-1]]), ctx.inverse).reshape(ctx.shape)


def _swap_halves(x: Tensor) -> Tensor:
    halves = x.reshape([-1, x.shape[-1] // 2])
    return paddle.gather(halves, _swap_order(halves.shape[0], str(x.place))).reshape(x.shape)


class _Rotate(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tables: dict[str, Tensor]) -> Tensor:
        ctx.tables = tables
        return x * tables["cos"] + _swap_halves(x) * tables["sin"]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.tables["cos"] - _swap_halves(gradient) * ctx.tables["sin"]


class _RmsNormalize(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        ctx.scale = paddle.rsqrt((x * x).mean(axis=-1, keepdim=True) + epsilon)
        normalized = x * ctx.scale
        ctx.save_for_backward(normalized)
        return normalized

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (normalized,) = ctx.saved_tensor()
        return (gradient - normalized * (gradient * normalized).mean(axis=-1, keepdim=True)) * ctx.scale


class _LayerNorm(PyLayer):
    """Sums are matmuls, which are several times as fast as Paddle's CPU reductions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        ctx.frozen, ctx.epsilon = [tensor.stop_gradient for tensor in (x, weight, bias)], epsilon
        ctx.save_for_backward(x, weight)
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensor()
        shape, size = x.shape, weight.shape[0]
        x, gradient = x.reshape([-1, size]), gradient.reshape([-1, size])
        centred = x - paddle.matmul(x, paddle.full([size, 1], 1 / size, x.dtype))
        rows = centred.unsqueeze(1)
        scale = paddle.rsqrt(paddle.matmul(rows, rows, transpose_y=True).squeeze(1) / size + ctx.epsilon)
        normalized = centred.multiply_(scale)
        products, shares = gradient * normalized, (weight / size).unsqueeze(1)
        ones = paddle.ones([x.shape[0]], x.dtype)
        parameter_gradients = [
            None if frozen else paddle.matmul(ones, terms)
            for frozen, terms in zip(ctx.frozen[1:], (products, gradient), strict=True)
        ]
        drift = normalized.multiply_(paddle.matmul(products, shares)).add_(paddle.matmul(gradient, shares))
        input_gradient = (gradient * weight).subtract_(drift).multiply_(scale).reshape(shape)
        return None if ctx.frozen[0] else input_gradient, *parameter_gradients


class _ScaleColumns(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.input_frozen, ctx.weight_frozen = x.stop_gradient, weight.stop_gradient
        ctx.save_for_backward(*([weight] if ctx.weight_frozen else [weight, x]))
        return x * weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weight, *inputs = ctx.saved_tensor()
        weight_gradient = None
        if not ctx.weight_frozen:
            terms = (gradient * inputs[0]).reshape([-1, weight.shape[0]])
            weight_gradient = paddle.matmul(paddle.ones(terms.shape[:1], terms.dtype), terms)
        return None if ctx.input_frozen else gradient * weight, weight_gradient


class _AddConstant(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, constant: Tensor) -> Tensor:
        return x + constant

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def split_heads(fused: Tensor, group: int, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as [rows, heads, T, head_dim].

    `fused` is [rows, T, width], with columns ordered [kv_head, (`group` queries, key, value), head_dim].
    """
    return _SplitHeads.apply(fused, group, head_dim)


def merge_heads(x: Tensor) -> Tensor:
    """[rows, heads, T, head_dim] to [rows, T, heads * head_dim]."""
    return _MergeHeads.apply(x)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + half]) of the last axis. The first half of `signed_sin` is negated."""
    return _Rotate.apply(x, {"cos": cos, "sin": signed_sin})


def rms_normalize(x: Tensor, epsilon: float) -> Tensor:
    """`x` over its root mean square along the last axis."""
    return _RmsNormalize.apply(x, epsilon)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return _LayerNorm.apply(x, weight, bias, epsilon)


def scale_columns(x: Tensor, weight: Tensor) -> Tensor:
    """`x * weight` along the last axis, without the slow backward of Paddle's CPU broadcast."""
    return _ScaleColumns.apply(x, weight)


def add_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """`scores + mask`, whose backward neither copies nor forms a gradient for the mask."""
    return _AddConstant.apply(scores, mask)


def select_positions(hidden: Tensor, positions: np.ndarray) -> Tensor:
    """[rows, K, H] from [rows, T, H], at each row's own `positions` [rows, K]. Positions may repeat."""
    rows, length, width = hidden.shape
    if positions.shape[1] == length and (positions == np.arange(length)).all():
        return hidden
    order = (positions + length * np.arange(rows)[:, None]).astype(np.int64).ravel()
    return paddle.gather(hidden.reshape([-1, width]), paddle.to_tensor(order)).reshape([rows, -1, width])
