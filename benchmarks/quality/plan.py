"""The runs: their settings, their order, and the data they are scored on."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUDGETS = (8.0, 3.0, None)
BUDGET_OF_OPACUS = 8.0
MRS_SCORED = 63
REFERENCES_SCORED = 200
MAX_NEW_TOKENS = 48

BANKING_TRAIN, BANKING_TEST = "banking77/train.csv", "banking77/test.csv"
E2E_TRAIN, E2E_TEST = "e2e/devset.csv", "e2e/testset_w_refs.csv"
DATA_FILES = (BANKING_TRAIN, BANKING_TEST, E2E_TRAIN, E2E_TEST)

SETTINGS: dict[str, dict[str, Any]] = {
    "banking77": {
        "recipe": "classify",
        "model": {
            "name_or_path": "sentence-transformers/all-MiniLM-L6-v2",
            "dropout": 0.0,
            "lora": {"rank": 4, "alpha": 16},
        },
        "data": {"train": BANKING_TRAIN, "label_field": "category", "max_seq_len": 32},
        "privacy": {"delta": 1e-5, "max_grad_norm": 1.0},
        "optimizer": {"name": "adamw", "learning_rate": 1e-2, "weight_decay": 0.0, "schedule": "linear"},
        "train": {"batch_size": 320, "micro_batch_size": 32, "max_steps": 20},
    },
    "e2e": {
        "recipe": "sft",
        "model": {"name_or_path": "distilbert/distilgpt2", "dropout": 0.0, "lora": {"rank": 4, "alpha": 16}},
        "data": {
            "train": E2E_TRAIN,
            "prompt_field": "mr",
            "response_field": "ref",
            "prompt_template": "{prompt}\n",
            "max_seq_len": 128,
        },
        "privacy": {"delta": 1e-5, "max_grad_norm": 1.0},
        "optimizer": {"name": "adamw", "learning_rate": 4e-3, "weight_decay": 0.0, "schedule": "linear"},
        "train": {"batch_size": 32, "micro_batch_size": 8, "max_steps": 16},
    },
}


@dataclass(frozen=True)
class Run:
    task: str
    trainer: str
    """ppdp, opacus or untrained."""
    epsilon: float | None = None
    seed: int = 1

    @property
    def name(self) -> str:
        budget = "" if self.epsilon is None else f"-epsilon{self.epsilon:g}"
        return f"{self.task}-{self.trainer}{budget}-seed{self.seed}"


def runs(seeds: int) -> list[Run]:
    """Seed by seed, so that a stop still leaves a whole table."""
    order = []
    for seed in range(1, seeds + 1):
        for budget in BUDGETS:
            order += [Run(task, "ppdp", budget, seed) for task in SETTINGS]
            if budget == BUDGET_OF_OPACUS:
                order.append(Run("banking77", "opacus", budget, seed))
        if seed == 1:
            order += [Run(task, "untrained") for task in SETTINGS]
    return order


def config_of(run: Run, data: Path, folder: Path) -> dict[str, Any]:
    """A ppdp config. The Opacus script and the scorer read the same one."""
    base = SETTINGS[run.task]
    source = {**base["data"], "train": str(data / base["data"]["train"])}
    if run.task == "banking77":
        # The 77 category names are public, and the test split has them all.
        source["labels"] = sorted({row["category"] for row in read_rows(data / BANKING_TEST)})
    budget = {"enabled": False} if run.epsilon is None else {"target_epsilon": run.epsilon}
    return {
        **base,
        "data": source,
        "parallel": {"threads": 1},
        "privacy": {**base["privacy"], **budget},
        "train": {**base["train"], "seed": run.seed, "output_dir": str(folder / "run")},
    }


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def evenly_spaced(items: list[Any], count: int) -> list[Any]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
