"""The per-example loop: one process, the plain model, ordinary autograd, float64, one unit at a time.

It shares no code with the clipping rules, the tape, the recipes' losses or the parallel layers.
"""

from collections.abc import Mapping

import numpy as np
import paddle
from paddle import Tensor

from ppdp.data.batching import MicroBatch
from ppdp.engine.randomness import Dropout
from ppdp.models import ModelSpec, load_plain_model
from ppdp.models.context import Context

Weights = Mapping[str, np.ndarray]


class Oracle:
    def __init__(self, spec: ModelSpec, weights: Weights, recipe: str, dpo_beta: float = 0.1) -> None:
        self.recipe, self.dpo_beta = recipe, dpo_beta
        self.model = load_plain_model(spec, lambda name: weights[name].astype(np.float64))

    def gradient(self, unit: MicroBatch, dropout: Dropout | None) -> dict[str, np.ndarray]:
        """Of the loss of one unit. Preference pairs are scored against these same weights, without adapters."""
        self._loss(unit, dropout).backward()
        gradient = {}
        for name, parameter in self.model.named_parameters():
            if not parameter.stop_gradient:
                gradient[name] = parameter.grad.numpy()
                parameter.clear_gradient(False)
        return gradient

    def _log_likelihoods(self, unit: MicroBatch, dropout: Dropout | None, adapters: bool = True) -> Tensor:
        logits = self.model(paddle.to_tensor(unit.tokens), Context(unit.lengths, dropout, adapters))
        chosen = np.zeros(logits.shape)
        for row, place in zip(*np.nonzero(unit.target_mask), strict=True):
            chosen[row, unit.target_positions[row, place], unit.targets[row, place]] = 1
        return ((logits - paddle.logsumexp(logits, -1, keepdim=True)) * paddle.to_tensor(chosen)).flatten(1).sum(1)

    def _loss(self, unit: MicroBatch, dropout: Dropout | None) -> Tensor:
        rows = self._log_likelihoods(unit, dropout)
        if self.recipe != "dpo":
            return -(rows / paddle.to_tensor(np.maximum(unit.target_mask.sum(1, dtype=np.float64), 1))).mean()
        with paddle.no_grad():
            reference = self._log_likelihoods(unit, None, adapters=False)
        signs = paddle.to_tensor([1.0, -1.0], "float64")
        margins = ((rows - reference).reshape([-1, 2]) * signs).sum(1)
        return paddle.log1p(paddle.exp(-self.dpo_beta * margins)).mean()


def norm(tensors: Weights) -> float:
    return float(np.sqrt(sum(np.square(values, dtype=np.float64).sum() for values in tensors.values())))


def clipped_sum(gradients: list[dict[str, np.ndarray]], bound: float) -> dict[str, np.ndarray]:
    factors = [min(1.0, bound / max(norm(gradient), 1e-300)) for gradient in gradients]
    return {
        name: np.sum([factor * gradient[name] for factor, gradient in zip(factors, gradients, strict=True)], axis=0)
        for name in gradients[0]
    }
