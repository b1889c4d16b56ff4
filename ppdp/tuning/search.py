"""Runs a search. Each trial is a run in a folder of its own, and the winner finishes in the search's folder.

Every step of every trial has the same sample rate and noise, and streams of its own. Which trial takes the next step
follows from released values. So the search is one run of its total length, and each trial states that epsilon.
"""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

from ppdp.backend.devices import check_devices
from ppdp.checkpoint.load import step_folders, step_of
from ppdp.config import Config, load_config, with_overrides
from ppdp.console import say
from ppdp.errors import CheckpointError, ConfigError, UserError
from ppdp.files import jsonable, load_model, locked, scratch_folder
from ppdp.launch import start
from ppdp.launch.settling import check_setup, settle
from ppdp.planning.summary import describe_run
from ppdp.privacy.budget_file import BudgetFile
from ppdp.privacy.means import STD
from ppdp.privacy.plan import PrivacyPlan, calibrated, with_evaluations
from ppdp.privacy.spending import total_epsilon
from ppdp.recipes import recipe_kind
from ppdp.run import launches
from ppdp.run.changes import result_settings
from ppdp.run.folder import CONFIG_FILE, RunFolder
from ppdp.run.inputs import load_inputs
from ppdp.run.job import Round
from ppdp.run.ledger import EVALUATIONS_FILE, LEDGER_FILE, Ledger, charged_steps
from ppdp.run.metrics import METRICS_FILE, read_metrics
from ppdp.run.statement import PRIVACY_FILE, PrivacyStatement, SearchStatement
from ppdp.run.tokens import tokens_to_plan
from ppdp.training.divergence import DIVERGED, DivergenceError
from ppdp.tuning.halving import rungs_for, total_steps, trials_of
from ppdp.tuning.record import TUNE_FILE, Search, Trial

_LOCK_FILE = ".tune.lock"
_NO_OWN_CHOICE = {"train.best_metric": None, "train.patience": None}


class Tuner:
    """Building it checks every trial and writes nothing."""

    def __init__(self, config: Config, tries: Mapping[str, Sequence[Any]]) -> None:
        self.config, self.run = config, RunFolder(config.train.output_dir)
        self._metric = config.train.best_metric or (
            "eval_accuracy" if recipe_kind(config).target == "label" else "eval_loss"
        )
        self._trials = [_typed(config, one) for one in trials_of(tries)]
        if len(set(map(repr, self._trials))) < len(self._trials):
            raise ConfigError("Two trials have the same settings. Give each one once.")
        self._own_plan = self._check()
        self.rungs = rungs_for(len(self._trials), self._own_plan.steps, self._own_plan.noise_block)
        self.search = self._earlier() or self._new()
        search = self.search
        plan = replace(self._own_plan, steps=total_steps(self.rungs), noise_multiplier=search.noise_multiplier)
        self.plan = with_evaluations(plan, sum(rung.trials for rung in self.rungs), search.holdout_noise)
        whole = SearchStatement(trials=len(self._trials), total_steps=plan.steps)
        planned = PrivacyStatement.planned(self.plan, config.privacy.key_file is not None, [])
        self.statement = planned.model_copy(update={"search": whole, "planned_steps": self._own_plan.steps})

    def _check(self) -> PrivacyPlan:
        config = self.config
        if not (config.data.holdout or config.data.validation):
            raise ConfigError("A search needs something to compare its trials on. Set data.holdout, such as 0.1.")
        if config.train.resume_from:
            raise ConfigError("A search starts anew. Give that run as model.name_or_path, not as train.resume_from.")
        if config.privacy.unit == "sequence" and any(key.startswith("model.") for key in self._trials[0]):
            raise ConfigError("Under privacy.unit: sequence, another model may cut other windows. Try other keys.")
        check_devices(config)
        self.run.check()
        spent = [load_inputs(with_overrides(config, trial), weights=False).already_spent() for trial in self._trials]
        if any(one != spent[0] for one in spent):
            raise ConfigError(
                "These starting models have spent different privacy, and the winner would state only its own. "
                "Start every trial from the same private model, or all from public ones."
            )
        first = with_overrides(config, self._trials[0], {"train.best_metric": self._metric})
        with scratch_folder() as scratch:
            unused = RunFolder(scratch / "run")
            elsewhere = with_overrides(
                first, {"train.output_dir": scratch / "run", "privacy.budget_file": None, "privacy.total_epsilon": None}
            )
            settled = settle(elsewhere, check_setup(first), unused, partial(tokens_to_plan, run=self.run), dry=True)
        self._spec, self._warnings = settled.inputs.source.spec, settled.warnings
        return settled.job.plan

    def _settings(self) -> dict[str, Any]:
        return jsonable(result_settings(self.config))

    def _sampling(self) -> tuple[int, float, int]:
        return self._own_plan.units, self._own_plan.sample_rate, self._own_plan.steps

    def _earlier(self) -> Search | None:
        if not (path := self.run.path / TUNE_FILE).exists():
            if (self.run.path / CONFIG_FILE).exists():
                raise CheckpointError(f"{self.run.path} holds a run that is no search. Choose a new train.output_dir.")
            return None
        try:
            found = load_model(path, Search)
        except ValueError as error:
            raise CheckpointError(f"Cannot read {path}: {error}. Restore it from a copy.") from None
        if (found.settings, found.metric, [one.overrides for one in found.trials]) != (
            self._settings(),
            self._metric,
            self._trials,
        ):
            raise CheckpointError(
                f"{self.run.path} holds a search with other settings or values to try. Restore them to go on, or "
                "choose a new train.output_dir."
            )
        if found.sampling != self._sampling():
            raise CheckpointError(
                f"The training data has changed since the search in {self.run.path} began. Restore it to go on, or "
                "choose a new train.output_dir."
            )
        return found

    def _new(self) -> Search:
        plan, target = replace(self._own_plan, steps=total_steps(self.rungs)), self.config.privacy.target_epsilon
        plan = calibrated(plan, target) if plan.enabled and target else plan
        holdout = with_evaluations(plan, sum(rung.trials for rung in self.rungs)).holdout
        return Search(
            id=launches.new_id(),
            settings=self._settings(),
            metric=self._metric,
            sampling=self._sampling(),
            split=launches.split_of(self.config),
            noise_multiplier=plan.noise_multiplier,
            noise_block=plan.noise_block,
            holdout_noise=holdout.noise_multiplier if holdout else None,
            trials=[Trial(overrides=one) for one in self._trials],
        )

    def finish(self) -> bool:
        """Takes the steps that remain. False if a signal stopped it."""
        self._account(dry=True)
        with locked(self.run.private / _LOCK_FILE, f"Another search is running in {self.run.path}. Wait for it."):
            self.search = self._earlier() or self.search  # it may have gone on meanwhile
            say(*describe_run(self.config, self._spec, self.plan, self.statement))
            say(*(f"Warning: {warning}" for warning in (*self._warnings, *self.plan.warnings())))
            return self._halve()

    def _halve(self) -> bool:
        alive, sign = list(range(len(self._trials))), recipe_kind(self.config).gains[self._metric.removeprefix("eval_")]
        for rung in self.rungs:
            alive = sorted(alive[: rung.trials])
            for number in alive:
                if not self._advance(number, rung.step):
                    return False
            scores = {number: sign * self.search.trials[number].scores[rung.step] for number in alive}
            alive = sorted((number for number in alive if math.isfinite(scores[number])), key=lambda one: -scores[one])
            if not alive:
                raise DivergenceError("Every remaining trial diverged. Search again among lower learning rates.")
        self.search.best = alive[0]
        self._save()
        return True

    def _folder(self, number: int) -> Path:
        return self.run.path / "trials" / str(number + 1)

    def _advance(self, number: int, step: int) -> bool:
        trial, last = self.search.trials[number], step == self._own_plan.steps
        folder = self.run.path if last else self._folder(number)
        if step not in trial.scores and _newest_step(folder) < step:
            say(f"Trial {number + 1} of {len(self._trials)}, to step {step}: {_as_text(trial.overrides)}")
            fixed: dict[str, Any] = {
                "privacy.noise_multiplier": self.plan.noise_multiplier,
                "privacy.noise_block": self.plan.noise_block,
            }
            fixed |= {"train.max_steps": self._own_plan.steps, "train.output_dir": folder}
            if last:
                fixed["train.resume_from"] = self._folder(number)
                if not step_folders(folder):
                    shutil.copyfile(self._folder(number) / METRICS_FILE, folder / METRICS_FILE)
            config = with_overrides(self.config, trial.overrides, _NO_OWN_CHOICE, fixed)
            try:
                start.train(config, round=Round(last_step=step, statement=self._account()))
            except UserError as error:
                if last or not str(error).startswith(DIVERGED):
                    raise
                say(f"Trial {number + 1} diverged, and is out.")
                trial.scores[step] = math.nan
        if step not in trial.scores:
            if _newest_step(folder) < step:
                return False
            row = next(row for row in read_metrics(folder / METRICS_FILE) if row["step"] == step)
            trial.scores[step], trial.deviations[step] = float(row[self._metric]), row.get(self._metric + STD, 0)
        self._save()
        return True

    def _account(self, dry: bool = False) -> PrivacyStatement:
        """Before each launch: the whole search with all that it has lost, in the budget file and in privacy.json."""
        plan, search = self.plan, self.search
        lost = self._lost()
        counts = {
            "training": plan.mechanism.terms(plan.steps)[2],
            "holdout": plan.holdout.evaluations if plan.holdout else 0,
        }
        search.counts = {side: max(count + lost[side], search.counts.get(side, 0)) for side, count in counts.items()}
        names = {"launch": search.id, "run": search.id, "name": self.run.path.resolve().name, "split": search.split}
        spends = launches.spends_of(plan, search.counts, **names)
        if self.config.privacy.budget_file:
            BudgetFile(self.config.privacy).charge(spends, search.counts, dry=dry)
        of_all = max(total_epsilon(spends, plan.delta) if search.counts != counts else 0, self.statement.epsilon or 0)
        statement = self.statement.model_copy(update={"launches": spends, "epsilon_including_lost_steps": of_all})
        if not dry:
            self._save()
            if not (self.run.path / CONFIG_FILE).exists():  # from then on the winner writes it
                unbegun = statement.model_copy(update={"steps": 0, "attempted_steps": 0})
                self.run.write_json(PRIVACY_FILE, unbegun.to_json())
        return statement

    def _lost(self) -> dict[str, int]:
        """Events that were begun and are in no checkpoint. The search's folder carries the winner's own on."""
        trials, block, lost = self.search.trials, self.plan.noise_block, {"training": 0, "holdout": 0}
        folders = {self._folder(number): trial for number, trial in enumerate(trials)}
        if (self.run.path / LEDGER_FILE).exists():
            winner = Path(load_config(self.run.path / CONFIG_FILE).train.resume_from or "")
            folders[self.run.path] = folders.pop(self._folder(int(winner.name) - 1))
        for folder, trial in folders.items():
            diverged = [step for step, score in trial.scores.items() if math.isnan(score)]  # its round was paid for
            step = max(_newest_step(folder), self.rungs[-2].step if folder == self.run.path else 0, *diverged)
            attempts = Ledger(folder / LEDGER_FILE).steps_taken
            if step < self._own_plan.steps:
                lost["training"] += max(charged_steps(attempts, step, block, False) - step, 0) // block
            lost["holdout"] += max(
                Ledger(folder / EVALUATIONS_FILE).steps_taken - sum(one.step <= step for one in self.rungs), 0
            )
        return lost

    def _save(self) -> None:
        self.run.write_json(TUNE_FILE, self.search.model_dump())


def _typed(config: Config, overrides: dict[str, Any]) -> dict[str, Any]:
    """As the settings read them, so that 1e-3 is a number."""
    values = with_overrides(config, overrides).model_dump()
    return jsonable({key: reduce(dict.__getitem__, key.split("."), values) for key in overrides})


def _newest_step(folder: Path) -> int:
    return max(map(step_of, step_folders(folder)), default=0)


def _as_text(overrides: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in overrides.items())
