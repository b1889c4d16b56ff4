"""What a search has spent: its whole plan, and all that its trials have lost.

Every step of every trial has the same sample rate and noise, and streams of its own. Which trial takes the next step
follows from released values. So the search is one run of its total length, and each trial states that epsilon.
"""

import math
from collections import Counter
from pathlib import Path

from ppdp.checkpoint.load import step_folders, step_of
from ppdp.config import load_config
from ppdp.privacy.budget_file import BudgetFile
from ppdp.privacy.spending import total_epsilon
from ppdp.run import launches
from ppdp.run.folder import CONFIG_FILE
from ppdp.run.ledger import EVALUATIONS_FILE, LEDGER_FILE, Ledger, charged_steps
from ppdp.run.statement import PrivacyStatement
from ppdp.tuning.record import Search
from ppdp.tuning.terms import Terms


def charge(terms: Terms, search: Search, dry: bool = False) -> PrivacyStatement:
    """Brings `search.counts` and any budget file up to date. Call it before each launch."""
    plan, lost = terms.plan, _lost_events(terms, search)
    planned = {
        "training": plan.mechanism.terms(plan.steps)[2],
        "holdout": plan.holdout.evaluations if plan.holdout else 0,
    }
    search.counts = {side: max(count + lost[side], search.counts.get(side, 0)) for side, count in planned.items()}
    name = terms.run.path.resolve().name
    spends = launches.spends_of(plan, search.counts, launch=search.id, run=search.id, name=name, split=search.split)
    if terms.config.privacy.budget_file:
        BudgetFile(terms.config.privacy).charge(spends, search.counts, dry=dry)
    of_all = max(total_epsilon(spends, plan.delta) if search.counts != planned else 0, terms.statement.epsilon or 0)
    return terms.statement.model_copy(update={"launches": spends, "epsilon_including_lost_steps": of_all})


def newest_step(folder: Path) -> int:
    return max(map(step_of, step_folders(folder)), default=0)


def _lost_events(terms: Terms, search: Search) -> Counter[str]:
    """Those that were begun and are in no checkpoint. The search's folder carries the winner's own on."""
    own, block, lost = terms.run.path, terms.plan.noise_block, Counter[str]()
    trials = {terms.folder(number): trial for number, trial in enumerate(search.trials)}
    if (own / LEDGER_FILE).exists():
        winner = Path(load_config(own / CONFIG_FILE).train.resume_from or "")
        trials[own] = trials.pop(terms.folder(int(winner.name) - 1))
    for folder, trial in trials.items():
        diverged = [step for step, score in trial.scores.items() if math.isnan(score)]  # its round was paid for
        step = max(newest_step(folder), terms.rungs[-2].step if folder == own else 0, *diverged)
        steps, evaluations = (Ledger(folder / name).steps_taken for name in (LEDGER_FILE, EVALUATIONS_FILE))
        if step < terms.winner_steps:
            lost["training"] += max(charged_steps(steps, step, block, False) - step, 0) // block
        lost["holdout"] += max(evaluations - sum(rung.step <= step for rung in terms.rungs), 0)
    return lost
