"""Reads privacy.json's content, and words it without ever rounding it down."""

import math
from decimal import ROUND_CEILING, Context
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from ppdp.checkpoint.manifest import Size, first_problem
from ppdp.errors import CheckpointError

Amount = Annotated[float, Field(ge=0)]


class Spent(BaseModel):
    """A run without privacy may leave most of these out."""

    enabled: bool = True
    epsilon: Amount | None
    epsilon_including_lost_steps: Amount | None = None
    delta: Amount | None = None
    noise_multiplier: Amount | None = None
    sample_rate: Amount | None = None
    max_grad_norm: Amount | None = None
    steps: Size | None = None
    attempted_steps: Size | None = None
    planned_steps: Size | None = None
    unit: str | None = None
    units: Size | None = None
    accountant: str | None = None
    key_file_used: bool = False
    earlier: list["Spent"] = []

    @property
    def guaranteed(self) -> bool:
        bounded = self.epsilon is not None and math.isfinite(self.epsilon) and self.delta is not None
        return self.enabled and self.noise_multiplier != 0 and bounded

    @property
    def lost_steps_cost(self) -> bool:
        return self.guaranteed and (self.epsilon_including_lost_steps or 0) > (self.epsilon or 0)

    def ancestors(self) -> list["Spent"]:
        """Each model that training started from, once, whether `earlier` lists it directly or inside another."""
        listed = set(map(repr, self.earlier))
        nested = [older for parent in self.earlier for older in parent.ancestors() if repr(older) not in listed]
        return [*nested, *self.earlier]

    def summary(self) -> str:
        if not self.guaranteed:
            return "NO privacy guarantee (epsilon inf)"
        text = f"epsilon {round_up(self.epsilon)} at delta {round_up(self.delta)} for each {self.unit or 'unit'}"
        if self.lost_steps_cost:
            text += f"; {round_up(self.epsilon_including_lost_steps)} counting every step that the run began"
        return text


def parse_spent(content: dict[str, Any], source: object) -> Spent:
    try:
        return Spent.model_validate(content)
    except ValidationError as error:
        raise CheckpointError(f"{source} is not valid ({first_problem(error)}). Restore it from a copy.") from None


def round_up(value: float | None) -> str:
    """To four significant digits. None stands for no bound."""
    return (
        f"{float(Context(prec=4, rounding=ROUND_CEILING).create_decimal(repr(value))):g}"
        if value is not None
        else "inf"
    )
