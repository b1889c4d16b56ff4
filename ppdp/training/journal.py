"""What rank 0 writes as a run goes: the ledger, privacy.json, both metrics logs and the terminal."""

from collections.abc import Callable
from typing import Any

from ppdp.console import say
from ppdp.files import jsonable
from ppdp.privacy.accounting import next_milestone
from ppdp.privacy.plan import PrivacyPlan
from ppdp.run.best import Best
from ppdp.run.folder import RunFolder
from ppdp.run.job import Job
from ppdp.run.ledger import LEDGER_FILE, Ledger, charged_steps
from ppdp.run.metrics import METRICS_FILE, MetricsLog, rows_until
from ppdp.run.statement import PRIVACY_FILE, PrivacyStatement
from ppdp.run.trackers import retire_visualdl
from ppdp.training.progress import Progress
from ppdp.training.trainer import StepResult

Row = dict[str, Any]
Listener = Callable[[Row], bool]
"""Gets each new line of metrics.jsonl, and says whether to stop."""


class Journal:
    """Every epsilon that it writes is an upper bound, also if the process is killed a moment later."""

    def __init__(self, job: Job, run: RunFolder, first_step: int, listener: Listener | None = None) -> None:
        self._run, self._job, self._plan, self._listener = run, job, job.plan, listener
        self.ended_by: str | None = None
        """What chose to end the run, having seen its results. It then claims the epsilon of its whole plan."""
        self._log_steps = job.config.train.log_steps
        self._ledger = Ledger(run.path / LEDGER_FILE)
        self._charged = charged_steps(self._ledger.steps_taken, first_step, job.plan.noise_block, job.same_streams)
        self._lost_steps = self._charged - first_step
        self._first_step = self._declared = first_step
        resumed = first_step if job.checkpoint else None
        public, private = (rows_until(folder / METRICS_FILE, resumed) for folder in (run.path, run.private))
        if job.private_validation:  # an earlier launch may have published it
            public, private = _moving_evaluations(public, private)
        self._private = MetricsLog(run.private / METRICS_FILE, private)
        if "visualdl" not in job.config.train.trackers:
            retire_visualdl(run.path / "visualdl", run.private)
        self._public = MetricsLog(run.path / METRICS_FILE, public, job.config.train.trackers)
        self.best = Best(job.config, run.path, public)
        self.best.record()
        self._shown_epsilon(first_step + 1)  # the accountant's slow start must not skew the time left
        self._progress = Progress(first_step, self._plan.steps)

    def statement(self, step: int, *, last: bool) -> PrivacyStatement:
        """For a checkpoint. Only a launch's last gets the accountant's tightest figure, which takes seconds."""
        if not self.ended_by:
            return self._statement(step, lambda steps: self._epsilon(steps, last))
        whole = self._statement(self._plan.steps, lambda steps: self._epsilon(steps, last))
        taken = {"steps": step, "attempted_steps": step + self._lost_steps, "chosen_among": self._plan.steps}
        return whole.model_copy(update=taken)

    def before_step(self, step: int) -> None:
        """privacy.json runs ahead to the next logged step, so that no crash leaves it too low."""
        if step > self._declared:
            self._declared = min(step + -step % self._log_steps, self._plan.steps)
            self._declare(self._statement(self._declared, self._shown_epsilon))
        if step == self._first_step + 1:
            self._ledger.charge_up_to(self._charged)
        self._ledger.record(step)

    def before_training(self, evaluation: dict[str, float]) -> None:
        public = {"step": 0, "epsilon": self._plan.epsilon_after(0), "learning_rate": 0.0}
        self._publish(public if self._job.private_validation else public | evaluation)
        if self._job.private_validation:
            self._private.write({"step": 0, **evaluation})
        self._progress.log(0, {}, evaluation)

    def after_step(self, step: int, result: StepResult, seconds: float, evaluation: dict[str, float]) -> None:
        self._progress.advance()
        if step % self._log_steps and step < self._plan.steps and not evaluation:
            return
        epsilon = self._shown_epsilon(step)
        public = {"step": step, "epsilon": epsilon, "learning_rate": result.learning_rate}
        private = {"step": step, "step_seconds": seconds, "tokens": result.tokens, **result.private_metrics}
        (private if self._job.private_validation else public).update(evaluation)
        self._private.write(private)
        self._publish(public)
        loss = {name: value for name, value in result.private_metrics.items() if name == "loss"}
        self._progress.show(loss)
        self._progress.log(step, {"epsilon": epsilon, **loss}, evaluation)

    def _publish(self, row: Row) -> None:
        self._public.write(row)
        self.best.note(row["step"], row)
        told = self._listener is not None and self._listener(jsonable(row))
        if row["step"] < self._plan.steps and (told or self.best.exhausted):
            self.ended_by = "A callback" if told else "train.patience"

    def close(self) -> None:
        self._progress.close()
        self._public.close()

    def settle(self, step: int) -> PrivacyStatement:
        """Ends the launch after `step`, with privacy.json no longer ahead of it."""
        self._declare(statement := self.statement(step, last=True))
        self.close()
        return statement

    def finish(self, step: int) -> None:
        """Once `step` is saved."""
        if step == self._first_step:
            self.close()
            say("Stopped before taking a step. Run the same command to go on.")
            return
        spent, saved = self.settle(step).summary(), self._run.path / f"step_{step}"
        if self.ended_by:
            say(f"{self.ended_by} ended the run after step {step}, with its whole plan's {spent}. Saved {saved}.")
        elif step < self._plan.steps:
            say(f"Stopped after step {step}, with {spent}. Saved {saved}; run the same command to resume.")
            if step % self._plan.noise_block and not self._job.binding:
                say("Warning: That step is inside a noise block. A resume begins a new block, which raises epsilon.")
        else:
            say(f"Finished {step} steps, with {spent}. Saved {saved}.")
        if self.best.checkpoint:
            say(f"The run stands for {self.best.checkpoint}, which has the best {self._job.config.train.best_metric}.")

    def _statement(self, step: int, epsilon_after: Callable[[int], float]) -> PrivacyStatement:
        attempted = step + self._lost_steps
        restarted = self._plan.restarted_blocks * self._plan.noise_block  # in `attempted`, and in the plan's own count
        return self._job.statement.after(
            step, epsilon_after(step), attempted, epsilon_after(max(attempted - restarted, step))
        ).by_corpus(self._plan, lambda one: self._corpus_epsilon(one, step))

    def _corpus_epsilon(self, plan: PrivacyPlan, steps: int) -> float:
        planned = next(one.epsilon for one in self._job.statement.corpora if one.sample_rate == plan.sample_rate)
        bound = min(next_milestone(steps), plan.steps)
        return planned if bound == plan.steps else min(plan.quick_epsilon_after(bound), planned)

    def _declare(self, statement: PrivacyStatement) -> None:
        self._run.write_json(PRIVACY_FILE, statement.to_json())
        self._progress.show({"epsilon": statement.epsilon or 0.0})

    def _shown_epsilon(self, steps: int) -> float:
        """Epsilon only grows, so that of a later step is a bound too."""
        milestone = next_milestone(steps)
        return self._epsilon(milestone if steps > self._plan.steps else min(milestone, self._plan.steps), tight=False)

    def _epsilon(self, steps: int, tight: bool) -> float:
        planned = self._job.statement.epsilon or 0.0
        if steps == self._plan.steps:
            return planned
        epsilon = self._plan.epsilon_after(steps) if tight else self._plan.quick_epsilon_after(steps)
        return min(epsilon, planned) if steps < self._plan.steps else max(epsilon, planned)


def _moving_evaluations(public: list[Row], private: list[Row]) -> tuple[list[Row], list[Row]]:
    by_step = {row["step"]: row for row in private}
    for row in public:
        if evaluation := {name: row.pop(name) for name in list(row) if name.startswith("eval_")}:
            by_step.setdefault(row["step"], {"step": row["step"]}).update(evaluation)
    return public, [by_step[step] for step in sorted(by_step)]
