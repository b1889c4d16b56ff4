"""The two ways into training: on processes that ppdp starts, or on those of Paddle's launcher."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from ppdp.backend.processes import Launch, die_with_parent, quieten_paddle
from ppdp.config import Config, with_overrides
from ppdp.errors import ConfigError, UserError
from ppdp.training.job import LOGS, Job, prepared_run
from ppdp.training.run_folder import RunFolder
from ppdp.training.supervisor import run_on_ranks
from ppdp.training.terminal import describe_layout
from ppdp.training.worker import exit_now, join_ranks, run_rank

_WAIT_TO_BE_STOPPED_SECONDS = 20


def fit_to_processes(config: Config, processes: int | None) -> Config:
    """Fills in dp_degree, if it was left out, with the processes that remain."""
    parallel = config.parallel
    if parallel.dp_degree is None:
        remaining = max((processes or 1) // parallel.processes, 1)
        config = with_overrides(config, f"parallel.dp_degree={remaining}")
    if processes is not None and config.parallel.processes != processes:
        raise ConfigError(
            f"The degrees need {describe_layout(config.parallel)}, but {processes} were started. "
            "Change the degrees in `parallel`, or the launcher's --nproc_per_node."
        )
    return config


def train(config: Config) -> None:
    """Trains on as many local processes as the degrees need."""
    config = fit_to_processes(config, None)
    with prepared_run(config) as run:
        if run:
            run_on_ranks(train_on_rank, {"folder": str(run.path)}, config.parallel.processes, run.path / LOGS)


def train_on_rank(folder: str) -> None:
    run = RunFolder(folder)
    job = Job.load(run)
    mesh = join_ranks(job.config)
    from ppdp.training.loop import run_job  # Paddle is imported only once the process is tuned

    run_job(job, run, mesh)


def train_as_launched(load: Callable[[], Config], launch: Launch) -> NoReturn:
    """This process is one rank of the launcher's. Rank 0 prepares the run while the others wait."""
    die_with_parent()
    quieten_paddle()
    logs: list[Path] = []

    def work() -> None:
        try:
            config = fit_to_processes(load(), launch.size)
        except UserError:
            if launch.rank % launch.local_size:  # every rank has met the same mistake: one on each host says so
                time.sleep(_WAIT_TO_BE_STOPPED_SECONDS)
                exit_now(2)
            raise
        mesh = join_ranks(config)
        from ppdp.training.loop import run_job

        with ExitStack() as held:
            mistake, unfinished = "", False
            if launch.rank == 0:
                try:
                    unfinished = held.enter_context(prepared_run(config)) is not None
                except UserError as error:
                    mistake = str(error)
            outcome = mesh.world.broadcast_bytes(0, b"mistake" if mistake else b"train" * unfinished)
            if outcome == b"mistake":
                if launch.rank == 0:
                    raise UserError(mistake)
                time.sleep(_WAIT_TO_BE_STOPPED_SECONDS)
                exit_now(2)
            if outcome:
                run = RunFolder(config.train.output_dir)
                logs.append(run.path / LOGS)
                run_job(Job.load(run), run, mesh)

    run_rank(work, launch.rank, lambda: logs[0] if logs else None)
