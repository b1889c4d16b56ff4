"""Stand-ins for the Paddle kernels that give a user's model wrong gradients."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, _C_ops
from paddle.distributed.fleet.layers.mpu import mp_ops

from ppdp.backend.cross_entropy import _CrossEntropy


@contextmanager
def repaired_kernels() -> Iterator[None]:
    """Inside, `layer_norm` is right with a frozen weight, and so is a `RowParallelLinear` that splits its input."""
    layer_norm, split = _C_ops.layer_norm, mp_ops._c_split

    def repaired_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, axis: int) -> Tensor:
        if weight is None or not weight.stop_gradient or x.stop_gradient or not x.place.is_cpu_place():
            return layer_norm(x, weight, bias, epsilon, axis)
        # The CPU kernel gets the input's gradient wrong unless the weight's is asked for too.
        scaled = layer_norm(x, None, None, epsilon, axis) * weight.reshape(x.shape[axis:])
        return scaled if bias is None else scaled + bias.reshape(x.shape[axis:])

    _C_ops.layer_norm, mp_ops._c_split = repaired_layer_norm, lambda tensor, group: _Split.apply(tensor, group)
    try:
        yield
    finally:
        _C_ops.layer_norm, mp_ops._c_split = layer_norm, split


@contextmanager
def without_recompute() -> Iterator[None]:
    """Inside, Fleet's `recompute` just calls its function. Neither of its forms survives several backward passes."""
    module = importlib.import_module("paddle.distributed.fleet.recompute.recompute")
    before = module.RecomputeFunction, module._recompute_without_reentrant

    def call(function: Callable, _a: Any, _b: Any, _c: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(module).update(
        RecomputeFunction=SimpleNamespace(apply=lambda function, _, *rest: call(function, *rest)),
        _recompute_without_reentrant=call,
    )
    try:
        yield
    finally:
        vars(module).update(RecomputeFunction=before[0], _recompute_without_reentrant=before[1])


def grad_of_copy(output: Tensor, targets: list[Tensor], seed: Tensor) -> list[Tensor | None] | None:
    """`paddle.grad`, keeping the graph. None if a node starts a backward pass of its own, which would crash Paddle."""
    backward, grad, nested = paddle.autograd.backward, paddle.grad, []

    def refuse(*_: Any, **__: Any) -> None:
        nested.append(True)
        raise RuntimeError("a backward pass inside paddle.grad")

    paddle.autograd.backward = paddle.grad = refuse
    try:
        return grad([output], targets, [seed], retain_graph=True, allow_unused=True)
    except Exception:
        if nested:
            return None
        raise
    finally:
        paddle.autograd.backward, paddle.grad = backward, grad


class _Split(paddle.autograd.PyLayer):
    """Fleet's own splits the last axis, and joins the gradients along the first."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return paddle.split(tensor, group.nranks, axis=-1)[group.rank].contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        parts: list[Tensor] = []
        dist.all_gather(parts, grad.contiguous(), group=ctx.group)
        return paddle.concat(parts, axis=-1)


class _RepeatableCrossEntropy(paddle.autograd.PyLayer):
    """The trainer's version turns its probabilities into the gradient in place, so it serves one backward pass."""

    forward = staticmethod(_CrossEntropy.forward)

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor, None]:
        saved = ctx.saved
        ctx.saved = (saved[0].clone(), *saved[1:])
        gradients = _CrossEntropy.backward(ctx, loss_grad)
        ctx.saved = saved
        return gradients


def make_cross_entropy_repeatable() -> None:
    def kernel(logits: Tensor, labels: Tensor, ignored: int, group_id: int, *_: int) -> tuple[None, Tensor]:
        group = dist.get_group(group_id)
        return None, _RepeatableCrossEntropy.apply(logits, labels, ignored, group if group.nranks > 1 else None)

    _C_ops.c_softmax_with_cross_entropy = kernel
