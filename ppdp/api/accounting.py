"""The accountant of every run, for Poisson sampling and independent noise."""

from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from ppdp.config.schema import MAX_STEPS
from ppdp.errors import ConfigError
from ppdp.files import first_problem
from ppdp.privacy.accounting import calibrate_noise, compute_epsilon
from ppdp.privacy.plan import MAX_EPSILON

_RANGES: dict[str, Any] = {
    "sample_rate": Annotated[float, Field(gt=0, le=1)],
    "noise_multiplier": Annotated[float, Field(ge=0, le=1e6)],
    "steps": Annotated[int, Field(ge=0, le=MAX_STEPS)],
    "target_epsilon": Annotated[float, Field(gt=0, le=MAX_EPSILON)],
    "delta": Annotated[float, Field(gt=0, lt=1)],
}


def _checked(**values: Any) -> list[Any]:
    found = []
    for name, value in values.items():
        try:
            found.append(TypeAdapter(_RANGES[name]).validate_python(value))
        except ValidationError as error:
            raise ConfigError(f"{name} is {value!r:.80}. {first_problem(error)}.") from None
    return found


def get_epsilon(*, sample_rate: float, noise_multiplier: float, steps: int, delta: float = 1e-5) -> float:
    """An upper bound on epsilon after `steps` steps, when one unit is added or removed. Infinite without noise."""
    return compute_epsilon(
        *_checked(sample_rate=sample_rate, noise_multiplier=noise_multiplier, steps=steps, delta=delta)
    )


def get_noise_multiplier(*, sample_rate: float, steps: int, target_epsilon: float, delta: float = 1e-5) -> float:
    """The least noise multiplier, to within 0.05%, with which `steps` steps spend at most `target_epsilon`."""
    terms = _checked(sample_rate=sample_rate, steps=steps, target_epsilon=target_epsilon, delta=delta)
    return calibrate_noise(*terms) if steps else 0.0
