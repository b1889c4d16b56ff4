"""Runs a search. Each trial is a run in a folder of its own, and the winner finishes in the search's folder."""

import math
import shutil
from pathlib import Path
from typing import Any

from ppdp.checkpoint.load import step_folders
from ppdp.config import with_overrides
from ppdp.console import say
from ppdp.errors import UserError
from ppdp.files import locked
from ppdp.launch import start
from ppdp.planning.summary import describe_run
from ppdp.privacy.means import STD
from ppdp.recipes import recipe_kind
from ppdp.run.folder import CONFIG_FILE
from ppdp.run.job import Round
from ppdp.run.metrics import METRICS_FILE, read_metrics
from ppdp.run.statement import PRIVACY_FILE, PrivacyStatement
from ppdp.training.divergence import DIVERGED, DivergenceError
from ppdp.tuning.account import charge, newest_step
from ppdp.tuning.record import TUNE_FILE, Search
from ppdp.tuning.terms import Terms, search_so_far

_LOCK_FILE = ".tune.lock"


class Tuner:
    """Keeps `search`, in tune.json too."""

    def __init__(self, terms: Terms, search: Search) -> None:
        self._terms, self._run, self.search = terms, terms.run, search

    def finish(self) -> bool:
        """Takes the steps that remain. False if a signal stopped it."""
        terms = self._terms
        charge(terms, self.search, dry=True)
        with locked(self._run.private / _LOCK_FILE, f"Another search is running in {self._run.path}. Wait for it."):
            self.search = search_so_far(self._run, self.search) or self.search  # it may have gone on meanwhile
            say(*describe_run(terms.config, terms.spec, terms.plan, terms.statement))
            say(*(f"Warning: {warning}" for warning in (*terms.warnings, *terms.plan.warnings())))
            return self._halve()

    def _halve(self) -> bool:
        trials = self.search.trials
        sign = recipe_kind(self._terms.config).gains[self.search.metric.removeprefix("eval_")]
        alive = list(range(len(trials)))
        for rung in self._terms.rungs:
            alive = sorted(alive[: rung.trials])
            for number in alive:
                if rung.step not in trials[number].scores and not self._advance(number, rung.step):
                    return False
            scores = {number: sign * trials[number].scores[rung.step] for number in alive}
            alive = sorted((number for number in alive if math.isfinite(scores[number])), key=lambda one: -scores[one])
            if not alive:
                raise DivergenceError("Every remaining trial diverged. Search again among lower learning rates.")
        self.search.best = alive[0]
        self._save()
        return True

    def _advance(self, number: int, step: int) -> bool:
        """Gives the trial its score at that step, unless a signal stops it."""
        trial, metric, last = self.search.trials[number], self.search.metric, step == self._terms.winner_steps
        folder = self._run.path if last else self._terms.folder(number)
        try:
            if newest_step(folder) < step:
                self._launch(number, step, folder)
        except UserError as error:
            if last or not str(error).startswith(DIVERGED):
                raise
            say(f"Trial {number + 1} diverged, and is out.")
            trial.scores[step] = math.nan
        else:
            if newest_step(folder) < step:
                return False
            row = next(row for row in read_metrics(folder / METRICS_FILE) if row["step"] == step)
            trial.scores[step], trial.deviations[step] = float(row[metric]), row.get(metric + STD, 0)
        self._save()
        return True

    def _launch(self, number: int, step: int, folder: Path) -> None:
        terms, tried = self._terms, self.search.trials[number].overrides
        values = " ".join(f"{key}={value}" for key, value in tried.items())
        say(f"Trial {number + 1} of {len(self.search.trials)}, to step {step}: {values}")
        fixed: dict[str, Any] = {
            "privacy.noise_multiplier": terms.plan.noise_multiplier,
            "privacy.noise_block": terms.plan.noise_block,
            "train.max_steps": terms.winner_steps,
            "train.output_dir": folder,
            "train.best_metric": None,
            "train.patience": None,
        }
        if step == terms.winner_steps:
            fixed["train.resume_from"] = terms.folder(number)
            if not step_folders(folder):
                shutil.copyfile(terms.folder(number) / METRICS_FILE, folder / METRICS_FILE)
        config = with_overrides(terms.config, tried, fixed)
        start.train(config, round=Round(last_step=step, statement=self._declare()))

    def _declare(self) -> PrivacyStatement:
        statement = charge(self._terms, self.search)
        self._save()
        if not (self._run.path / CONFIG_FILE).exists():  # from then on the winner writes it
            unbegun = statement.model_copy(update={"steps": 0, "attempted_steps": 0})
            self._run.write_json(PRIVACY_FILE, unbegun.to_json())
        return statement

    def _save(self) -> None:
        self._run.write_json(TUNE_FILE, self.search.model_dump())
