"""The training loop of one rank."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ppdp.backend.mesh import Mesh
from ppdp.checkpoint.load import Checkpoint
from ppdp.data.store import TokenStore
from ppdp.engine.randomness import shared_key
from ppdp.privacy.keys import Key
from ppdp.training.inputs import Inputs, load_inputs
from ppdp.training.job import TOKENS, Job
from ppdp.training.journal import Journal
from ppdp.training.run_folder import RunFolder
from ppdp.training.saving import save_checkpoint
from ppdp.training.trainer import Trainer


@contextmanager
def _stop_requests() -> Iterator[Callable[[], bool]]:
    """SIGTERM and Ctrl-C only raise a flag, so that the step is finished and saved."""
    received: list[int] = []
    before = {}
    for number in (signal.SIGTERM, signal.SIGINT):
        before[number] = signal.signal(number, lambda number, _: received.append(number))
        signal.siginterrupt(number, False)  # Gloo treats an interrupted wait as fatal
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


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
    settings, steps = job.config.train, job.record.plan.steps
    inputs = load_inputs(job.config)
    trainer = _start_trainer(job, inputs, run, mesh)
    validation = TokenStore(run.path / TOKENS / "validation") if job.config.data.validation else None
    step = trainer.optimizer.steps_taken

    def evaluate() -> dict[str, float]:
        metrics = trainer.scorer.evaluate(validation) if validation else {}
        return {f"eval_{name}": value for name, value in metrics.items()}

    def due(interval: int) -> bool:
        return step == steps or (interval > 0 and step % interval == 0)

    evaluation = evaluate() if step == 0 else {}
    journal = Journal(job, run, step) if mesh.world.rank == 0 else None
    if journal and evaluation:
        journal.before_training(evaluation)
    with _stop_requests() as asked_to_stop:
        stopping = False
        while step < steps and not stopping:
            step += 1
            if journal:
                journal.before_step(step)
            mesh.world.barrier()  # no rank begins a step that the ledger does not hold
            began = time.perf_counter()
            result = trainer.step()
            seconds = time.perf_counter() - began
            stopping = bool(mesh.world.sum_array(np.array([int(asked_to_stop())]))[0])
            # A stop may come with little time, so it skips an evaluation unless this is the last.
            evaluation = evaluate() if step == steps or (due(settings.eval_steps) and not stopping) else {}
            if journal:
                journal.after_step(step, result, seconds, evaluation)
            if stopping or due(settings.save_steps):
                save_checkpoint(trainer, run.path, inputs.tokenizer, journal.privacy(step) if journal else {})
        if journal:
            journal.finish(step)
        mesh.world.barrier()
