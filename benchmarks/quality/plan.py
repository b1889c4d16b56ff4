"""The runs, in order, and what `ppdp init` is told for each. It chooses everything else."""

import csv
from dataclasses import dataclass
from pathlib import Path

BUDGETS = (3.0, 1.0, 8.0)
RATES = (0.005, 0.015, 0.05, 0.15)
BEAMS, MAX_NEW_TOKENS = 5, 64
DECODINGS = {"generated.jsonl": 0, "no_repeats.jsonl": 3}
"""Each file's `--no-repeat-ngram-size`. 3 did better than 0 and 4 on the development split."""

BANKING_TRAIN, BANKING_TEST = "banking77/train.csv", "banking77/test.csv"
E2E_TRAIN, E2E_TEST = "e2e/trainset.csv.gz", "e2e/testset_w_refs.csv"
DATA_FILES = (BANKING_TRAIN, BANKING_TEST, E2E_TRAIN, E2E_TEST)
TASKS = ("banking77", "tuning", "e2e")
"""`tuning` is on Banking77 too."""


@dataclass(frozen=True)
class Run:
    task: str
    trainer: str
    """ppdp or opacus."""
    epsilon: float | None
    number: int = 1
    rate: float | None = None
    """Under `tuning`: that of a single run with no holdout. None is the search over all RATES."""

    @property
    def name(self) -> str:
        budget = "" if self.epsilon is None else f"-epsilon{self.epsilon:g}"
        return f"{self.task}-{self.trainer}{budget}-{self.number}" + (f"-rate{self.rate:g}" if self.rate else "")


def runs(repeats: int) -> list[Run]:
    """Round by round, so that a stop still leaves a whole table."""
    order = [Run("banking77", "ppdp", None), Run("e2e", "ppdp", 3.0)]
    for number in range(1, repeats + 1):
        order += [Run("banking77", trainer, budget, number) for budget in BUDGETS for trainer in ("ppdp", "opacus")]
    return order + [Run("tuning", "ppdp", 3.0, rate=rate) for rate in (None, *RATES)]


def given_keys(run: Run, data: Path, folder: Path) -> list[str]:
    keys = ["privacy.enabled=false" if run.epsilon is None else f"privacy.target_epsilon={run.epsilon}"]
    keys.append(f"train.output_dir={folder / 'run'}")
    if run.task == "tuning":
        keys += [f"optimizer.learning_rate={run.rate}", "data.holdout=null"] if run.rate else []
    if run.task == "e2e":
        return [
            *keys,
            "recipe=sft",
            f"data.train={data / E2E_TRAIN}",
            "data.prompt_field=mr",
            "data.response_field=ref",
        ]
    labels = sorted({row["category"] for row in read_rows(data / BANKING_TEST)})  # public: the test split has them all
    (folder / "labels.txt").write_text("\n".join(labels))
    keys += ["recipe=classify", f"data.train={data / BANKING_TRAIN}", "data.label_field=category"]
    return [*keys, f"data.labels={folder / 'labels.txt'}"]


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
