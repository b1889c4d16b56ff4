"""Cross-entropy over classes that may be split over mp, holding one [tokens, classes] tensor between the passes."""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import Tensor


class _CrossEntropy(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, ignored: int, group: Any) -> Tensor:
        classes = logits.shape[-1]
        flat = logits.reshape([-1, classes])
        wanted = labels.numpy().ravel()
        columns = wanted - (group.rank * classes if group else 0)
        held = paddle.to_tensor((columns >= 0) & (columns < classes))
        slots = paddle.to_tensor(np.arange(len(wanted)) * classes + columns.clip(0, classes - 1))
        target = paddle.gather(flat.reshape([-1]), slots)

        # Paddle's logsumexp and log_softmax are slow on CPU; the largest logit and its probability give the same.
        probabilities = F.softmax(flat)
        peak = paddle.to_tensor(np.arange(len(wanted)) * classes) + flat.argmax(-1)
        own_total = paddle.gather(flat.reshape([-1]), peak) - paddle.gather(probabilities.reshape([-1]), peak).log()
        total = own_total
        if group:
            shares = paddle.zeros([group.nranks, 2, len(wanted)], flat.dtype)
            shares[group.rank] = paddle.stack([own_total, paddle.where(held, target, paddle.zeros_like(target))])
            dist.all_reduce(shares, group=group)
            total, target = paddle.logsumexp(shares[:, 0], axis=0), shares[:, 1].sum(0)
        counted = paddle.to_tensor(wanted != ignored).astype(flat.dtype)
        ctx.saved = probabilities, (own_total - total).exp(), slots, held.astype(flat.dtype), counted, logits.shape
        return ((total - target) * counted).reshape([*logits.shape[:-1], 1])

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor, None]:
        grad, own_share, slots, held, counted, shape = ctx.saved
        ctx.saved = None
        weights = loss_grad.reshape([-1]) * counted
        flat = grad.multiply_((weights * own_share).unsqueeze(1)).reshape([-1])
        flat.scatter_(slots, paddle.gather(flat, slots) - weights * held)
        return flat.reshape(shape), None


def split_cross_entropy_kernel(
    logits: Tensor, labels: Tensor, ignored: int, group_id: int, *_: int
) -> tuple[None, Tensor]:
    """Stands in for `c_softmax_with_cross_entropy`, which has no CPU kernel. Gives the loss and not the softmax."""
    group = dist.get_group(group_id)
    return None, _CrossEntropy.apply(logits, labels, ignored, group if group.nranks > 1 else None)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss at each label, [..., 1], for classes that are all on this rank."""
    return _CrossEntropy.apply(logits, labels, -1, None)
