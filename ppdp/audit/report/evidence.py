"""What verify.json and audit.json hold."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ppdp.checkpoint.manifest import Size, first_problem
from ppdp.checkpoint.spent import Amount
from ppdp.errors import CheckpointError
from ppdp.training.run_folder import RunFolder


class Check(BaseModel):
    name: str
    passed: bool
    detail: str = ""


class Verification(BaseModel):
    passed: bool
    layout: str
    device: str
    checks: list[Check]

    @property
    def all_passed(self) -> bool:
        return self.passed and all(check.passed for check in self.checks)


class Leakage(BaseModel):
    exposure_bits: float
    max_exposure_bits: float
    extraction_rate: float
    inference_accuracy: float
    inference_chance: float
    membership_auc: float


class LeakagePair(BaseModel):
    private: Leakage
    non_private: Leakage


class Audit(BaseModel):
    epsilon: Amount
    delta: Amount
    epsilon_lower_bound: Amount
    confidence: Amount
    canaries: Size
    guesses: Size
    correct: Size
    layout: str
    data: str
    leakage: LeakagePair | None = None

    @property
    def refutes_claim(self) -> bool:
        return self.epsilon_lower_bound > self.epsilon


Evidence = TypeVar("Evidence", Verification, Audit)


def read_evidence(run: RunFolder, name: str, kind: type[Evidence]) -> Evidence | None:
    content = run.read_json(name)
    try:
        return None if content is None else kind.model_validate(content)
    except ValidationError as error:
        raise CheckpointError(
            f"{run.path / name} is not valid ({first_problem(error)}). Make it again, or move it away."
        ) from None
