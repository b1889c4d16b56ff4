"""Sums one step's gradients over a rank's micro-batches, through the pipeline.

A stage cannot clip until the first stage has finished its backward pass. So the running squared norms travel back
beside the hidden state's gradient, and the first stage turns them into factors. Those of micro-batch i ride forward
with micro-batch i + pp, and the last pp sets are broadcast. No stage holds more than pp tapes.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import paddle
from paddle import Tensor

from ppdp.backend.gradient_sums import GradientSums
from ppdp.backend.pipeline import Message, Pipeline
from ppdp.data.batching import MicroBatch
from ppdp.engine.model_part import ModelPart
from ppdp.engine.passes import PlainPass, PrivatePass
from ppdp.engine.randomness import Dropout
from ppdp.engine.tape import Tape
from ppdp.models.context import Context
from ppdp.privacy.clipping import clipping_factors
from ppdp.privacy.plan import PrivacyPlan

UnitLosses = Callable[[int, MicroBatch, Tensor], Tensor]
"""From a micro-batch's number, its rows and the cross-entropy at their targets, to each unit's loss."""


class PlainStep:
    """Sums gradients with no clipping, for a run without privacy."""

    def __init__(self, part: ModelPart, sums: GradientSums, pipeline: Pipeline, recompute: bool) -> None:
        self.part, self.sums, self.pipeline, self.recompute = part, sums, pipeline, recompute
        self.mesh = part.mesh
        self.tokens = 0
        """How many this rank read in the last step."""
        self._real_factors: list[Tensor] = []
        self._in_flight: deque[PlainPass] = deque()
        self._prepare_parameters()

    def run(
        self, batches: Sequence[MicroBatch], unit_losses: UnitLosses, dropout: Callable[[MicroBatch], Dropout]
    ) -> None:
        self.tokens, self._real_factors = 0, []

        def forward(index: int, received: Message) -> Message:
            batch = batches[index]
            self.tokens += batch.token_count
            ctx = Context(lengths=batch.lengths, dropout=dropout(batch), token_types=batch.token_types)
            factors_in_transit = self._before_forward(index, received[1:])
            self._in_flight.append(self._new_pass(batch, ctx, partial(unit_losses, index, batch)))
            return self._in_flight[-1].forward(received[0] if received else None), *factors_in_transit

        self.pipeline.train(len(batches), forward, self._backward)

    def clipped(self) -> list[Tensor]:
        """Whether the last step clipped each unit, on the first stage."""
        return [paddle.concat(self._real_factors) < 1] if self._real_factors else []

    def clipped_units(self) -> int:
        """How many the last step clipped, on the first stage. Outside the guarantee, like `tokens`."""
        return sum(int(flags.sum()) for flags in self.clipped())

    def _prepare_parameters(self) -> None:
        for parameter in self.part.trainable.values():
            parameter.stop_gradient = False

    def _new_pass(self, batch: MicroBatch, ctx: Context, losses: Callable[[Tensor], Tensor]) -> PlainPass:
        return PlainPass(self.part, self.sums, batch, ctx, losses, self.recompute)

    def _before_forward(self, index: int, factors_in_transit: Message) -> Message:
        return ()

    def _backward(self, index: int, received: Message) -> Message:
        grad = self._in_flight.popleft().backward(received[0] if received else None)
        return () if self.mesh.first_stage else (grad,)


class PrivateStep(PlainStep):
    """Each unit's whole-model gradient enters the sums with a norm of at most the plan's bound."""

    def __init__(
        self,
        part: ModelPart,
        sums: GradientSums,
        pipeline: Pipeline,
        recompute: bool,
        plan: PrivacyPlan,
        second_pass: bool,
    ) -> None:
        super().__init__(part, sums, pipeline, recompute)
        self.plan, self.second_pass = plan, second_pass
        self._unclipped: deque[PrivatePass] = deque()
        self._factors: deque[Tensor] = deque()

    def run(
        self, batches: Sequence[MicroBatch], unit_losses: UnitLosses, dropout: Callable[[MicroBatch], Dropout]
    ) -> None:
        super().run(batches, unit_losses, dropout)
        last_factors = [
            self._factors.popleft() if self.mesh.first_stage else paddle.zeros([len(waiting.batch.units)], "float64")
            for waiting in self._unclipped
        ]
        self.mesh.pp.broadcast(0, last_factors)
        for factors in last_factors:
            self._unclipped.popleft().add_clipped(factors)

    def _prepare_parameters(self) -> None:
        """They stay frozen, so no unclipped weight gradient ever exists."""
        self._tape = Tape([segment.layer for segment in self.part.segments], self.part.trainable)

    def _new_pass(self, batch: MicroBatch, ctx: Context, losses: Callable[[Tensor], Tensor]) -> PlainPass:
        return PrivatePass(self.part, self.sums, batch, ctx, losses, self.recompute, self._tape, self.second_pass)

    def _before_forward(self, index: int, factors_in_transit: Message) -> Message:
        if index < self.mesh.pp.size:
            return ()
        factors = self._factors.popleft() if self.mesh.first_stage else factors_in_transit[0].detach()
        self._unclipped.popleft().add_clipped(factors)
        return (factors,)

    def _backward(self, index: int, received: Message) -> Message:
        current = self._in_flight.popleft()
        assert isinstance(current, PrivatePass)
        grad, later_norms, *head_rows = received or (None, None)
        current.head_rows = head_rows[0] if head_rows else None
        grad, norms = current.backward(grad), current.squared_norms()
        norms = norms if later_norms is None else norms + later_norms.detach()
        self._unclipped.append(current)
        if self.mesh.first_stage:
            factors = clipping_factors(norms, self.plan.max_grad_norm, self.mesh.mp.sum, self.plan.clipping)
            self._factors.append(factors)
            real = int((current.batch.units >= 0).sum())
            self._real_factors += [factors[:real]] if real else []
            return ()
        head_rows, current.head_rows = [] if current.head_rows is None else [current.head_rows], None
        return grad, norms, *head_rows
