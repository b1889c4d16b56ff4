"""What rank 0 writes as a run goes: the ledger, privacy.json, both metrics logs and the terminal."""

from typing import Any

from ppdp.checkpoint.spent import parse_spent
from ppdp.training.job import Job
from ppdp.training.ledger import Ledger
from ppdp.training.metrics import MetricsLog
from ppdp.training.privacy_record import LEDGER_FILE, PRIVACY_FILE
from ppdp.training.run_folder import RunFolder
from ppdp.training.terminal import Progress, say
from ppdp.training.trainer import StepResult


class Journal:
    def __init__(self, job: Job, run: RunFolder, first_step: int) -> None:
        self._run, self._record, self._plan = run, job.record, job.record.plan
        self._log_steps = job.config.train.log_steps
        self._ledger = Ledger(run.path / LEDGER_FILE)
        self._lost_steps = max(self._ledger.steps_taken - first_step, 0)
        self._first_step = self._declared = first_step
        kept = first_step if job.checkpoint else -1
        board = run.path / "visualdl" if job.config.train.visualdl else None
        self._public = MetricsLog(run.path / "metrics.jsonl", kept, board)
        self._private = MetricsLog(run.private / "metrics.jsonl", kept)
        self._plan.epsilon_after(first_step + 1)  # the accountant's slow start must not skew the time left
        self._progress = Progress(first_step, self._plan.steps)

    def privacy(self, step: int) -> dict[str, Any]:
        return self._record.after(step, step + self._lost_steps)

    def before_step(self, step: int) -> None:
        """privacy.json runs ahead to the next logged step, so that no crash leaves it too low."""
        if step > self._declared:
            self._declared = min(step + -step % self._log_steps, self._plan.steps)
            self._run.write_json(PRIVACY_FILE, self.privacy(self._declared))
            self._progress.show({"epsilon": self._plan.epsilon_after(self._declared)})
        self._ledger.record(step)

    def before_training(self, evaluation: dict[str, float]) -> None:
        self._public.write({"step": 0, "epsilon": self._plan.epsilon_after(0), "learning_rate": 0.0, **evaluation})
        self._progress.log(0, {}, evaluation)

    def after_step(self, step: int, result: StepResult, seconds: float, evaluation: dict[str, float]) -> None:
        self._progress.advance()
        if step % self._log_steps and step < self._plan.steps and not evaluation:
            return
        epsilon = self._plan.epsilon_after(step)
        self._public.write({"step": step, "epsilon": epsilon, "learning_rate": result.learning_rate, **evaluation})
        self._private.write({"step": step, "step_seconds": seconds, "tokens": result.tokens, **result.private_metrics})
        loss = {name: value for name, value in result.private_metrics.items() if name == "loss"}
        self._progress.show(loss)
        self._progress.log(step, {"epsilon": epsilon, **loss}, evaluation)

    def close(self) -> None:
        self._progress.close()
        self._public.close()

    def finish(self, step: int) -> None:
        """Once `step` is saved."""
        self._progress.show({"epsilon": self._plan.epsilon_after(step)})
        self.close()
        if step == self._first_step:
            say("Stopped before taking a step. Run the same command to go on.")
            return
        privacy = self.privacy(step)
        self._run.write_json(PRIVACY_FILE, privacy)
        spent, saved = parse_spent(privacy, PRIVACY_FILE).summary(), self._run.path / f"step_{step}"
        if step < self._plan.steps:
            say(f"Stopped after step {step}, with {spent}. Saved {saved}; run the same command to resume.")
        else:
            say(f"Finished {step} steps, with {spent}. Saved {saved}.")
