"""The training loop of one rank."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ppdp.backend.mesh import Mesh
from ppdp.backend.processes import Launch
from ppdp.checkpoint.load import Checkpoint
from ppdp.data.store import TokenStore
from ppdp.data.tokenizer import Tokenizer
from ppdp.engine.randomness import shared_key
from ppdp.privacy.keys import Key
from ppdp.training.inputs import Inputs, load_inputs
from ppdp.training.job import TOKENS, Job
from ppdp.training.journal import Journal
from ppdp.training.run_folder import RunFolder
from ppdp.training.saving import save_checkpoint
from ppdp.training.stop_signals import stop_requests
from ppdp.training.terminal import say_stopping
from ppdp.training.trainer import Trainer


def _start_trainer(job: Job, inputs: Inputs, run: RunFolder, mesh: Mesh) -> Trainer:
    config = job.config
    if config.privacy.enabled or config.privacy.key_file:
        key = shared_key(mesh.world, config.privacy.key_file, job.digest)
    else:
        key = Key.public(config.train.seed)
    checkpoint = Checkpoint(Path(job.checkpoint), verify=False) if job.checkpoint else None  # checked with the job
    trainer = Trainer(
        config,
        inputs.source.spec,
        job.record.plan,
        mesh,
        key,
        TokenStore(run.path / TOKENS / "train"),
        inputs.starting_weights(config.train.seed),
        checkpoint.read if checkpoint else None,
    )
    if checkpoint:
        trainer.restore(checkpoint.state.step, checkpoint.read)
    return trainer


def run_job(job: Job, run: RunFolder, mesh: Mesh) -> None:
    inputs = load_inputs(job.config)
    trainer = _start_trainer(job, inputs, run, mesh)
    mesh.world.barrier()  # loading takes ranks unequal times, and the first pipeline message has a shorter timeout
    validation = TokenStore(run.path / TOKENS / "validation") if job.config.data.validation else None
    leads, step = mesh.world.rank == 0, trainer.optimizer.steps_taken
    evaluation = _evaluate(trainer, validation) if step == 0 else {}
    journal = Journal(job, run, step) if leads else None
    if journal and evaluation:
        journal.before_training(evaluation)
    announce = say_stopping if leads else lambda: None
    try:
        with stop_requests(announce, process_ends=Launch.from_environment() is not None) as asked_to_stop:
            _Loop(trainer, run, inputs.tokenizer, validation, journal, asked_to_stop).train()
    finally:
        if journal:
            journal.close()


def _evaluate(trainer: Trainer, validation: TokenStore | None) -> dict[str, float]:
    metrics = trainer.scorer.evaluate(validation) if validation else {}
    return {f"eval_{name}": value for name, value in metrics.items()}


@dataclass
class _Loop:
    trainer: Trainer
    run: RunFolder
    tokenizer: Tokenizer
    validation: TokenStore | None
    journal: Journal | None
    """Rank 0 alone has one."""
    asked_to_stop: Callable[[], bool]

    def train(self) -> None:
        step = saved = self.trainer.optimizer.steps_taken
        while step < self.trainer.plan.steps and not self._stopping():
            step += 1
            self._take(step)
            if _is_due(step, self.trainer.config.train.save_steps):
                self._save(step)
                saved = step
        if saved != step:
            self._save(step)
        if self.journal:
            self.journal.finish(step)
        self.trainer.mesh.world.barrier()

    def _stopping(self) -> bool:
        """A collective: whether any rank was asked."""
        return bool(self.trainer.mesh.world.sum_array(np.array([int(self.asked_to_stop())]))[0])

    def _take(self, step: int) -> None:
        trainer = self.trainer
        if self.journal:
            self.journal.before_step(step)
        trainer.mesh.world.barrier()  # no rank begins a step that the ledger does not hold
        began = time.perf_counter()
        result = trainer.step()
        seconds = time.perf_counter() - began
        # A stop may come with little time, so it skips an evaluation unless this is the last.
        due = step == trainer.plan.steps or (_is_due(step, trainer.config.train.eval_steps) and not self._stopping())
        evaluation = _evaluate(trainer, self.validation) if due else {}
        if self.journal:
            self.journal.after_step(step, result, seconds, evaluation)

    def _save(self, step: int) -> None:
        save_checkpoint(self.trainer, self.run.path, self.tokenizer, self.journal.privacy(step) if self.journal else {})


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
