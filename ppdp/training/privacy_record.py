"""The content of privacy.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppdp.checkpoint.files import jsonable, read_json
from ppdp.checkpoint.spent import parse_spent
from ppdp.privacy.accounting import ACCOUNTANT
from ppdp.privacy.plan import PrivacyPlan

PRIVACY_FILE = "privacy.json"
LEDGER_FILE = "ledger.txt"


@dataclass(frozen=True)
class PrivacyRecord:
    plan: PrivacyPlan
    key_file_used: bool
    earlier: list[dict[str, Any]]
    """What the starting model had already spent."""

    def after(self, steps: int, attempted_steps: int) -> dict[str, Any]:
        plan = self.plan
        return jsonable(
            {
                "enabled": plan.enabled,
                "epsilon": plan.epsilon_after(steps),
                "epsilon_including_lost_steps": max(plan.epsilon_after(attempted_steps), plan.epsilon_after(steps)),
                "delta": plan.delta,
                "noise_multiplier": plan.noise_multiplier,
                "sample_rate": plan.sample_rate,
                "steps": steps,
                "attempted_steps": attempted_steps,
                "planned_steps": plan.steps,
                "max_grad_norm": plan.max_grad_norm,
                "unit": plan.unit,
                "units": plan.units,
                "accountant": ACCOUNTANT,
                "key_file_used": self.key_file_used,
                "earlier": self.earlier,
            }
        )


def already_spent(model_folder: Path | None) -> list[dict[str, Any]]:
    """The records of every ppdp run behind a model, oldest first."""
    if model_folder is None or (record := read_json(model_folder / PRIVACY_FILE)) is None:
        return []
    parse_spent(record, model_folder / PRIVACY_FILE)
    return [*record.pop("earlier", []), record]
