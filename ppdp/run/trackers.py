"""Copies of metrics.jsonl for experiment trackers. They get its numbers, and nothing of the host or the terminal.

None can drop a record, so each launch starts afresh with the lines that stay. A step's true time depends on the data,
so they are told 0.
"""

import importlib
import importlib.util
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ppdp.config import choose
from ppdp.console import complain
from ppdp.errors import ConfigError
from ppdp.files import make_folder, writing

_VISUALDL_FILE = "vdlrecords.ppdp.log"
Log = Callable[[int, dict[str, float]], object]
Opened = tuple[Log, Callable[[], object]]
"""How to log a step's values, and how to end."""


def _visualdl(library: Any, folder: Path) -> Opened:
    make_folder(folder)
    (folder / _VISUALDL_FILE).unlink(missing_ok=True)
    writer = library.LogWriter(str(folder), file_name=_VISUALDL_FILE, flush_secs=10)
    return lambda step, values: [writer.add_scalar(*one, step, walltime=0) for one in values.items()], writer.close


def _tensorboard(library: Any, folder: Path) -> Opened:
    for earlier in folder.glob("events.out.tfevents.*"):
        earlier.unlink()
    writer = importlib.import_module("tensorboard.summary").Writer(str(folder))

    def log(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step, wall_time=0)
        writer.flush()

    return log, writer.close


def _wandb(library: Any, folder: Path) -> Opened:
    """Left to itself, it would upload the terminal, which may hold private figures, and the host's load.

    It times each step whatever it is told, so its files go to private/.
    """
    off = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True, "disable_git": True}
    settings = library.Settings(console="off", save_code=False, x_save_requirements=False, quiet=True, **off)
    run = library.init(
        name=os.environ.get("WANDB_NAME", folder.parent.name),
        dir=folder.parent / "private",
        settings=settings,
        reinit="create_new",
    )
    return lambda step, values: run.log({**values, "_timestamp": 0}, step=step, commit=True), run.finish


def _mlflow(library: Any, folder: Path) -> Opened:
    make_folder(folder)
    store = None if library.is_tracking_uri_set() else f"sqlite:///{folder.resolve() / 'mlflow.db'}"
    client, name = library.MlflowClient(store), os.environ.get("MLFLOW_EXPERIMENT_NAME", "ppdp")
    experiment = (
        found.experiment_id if (found := client.get_experiment_by_name(name)) else client.create_experiment(name)
    )
    run = client.create_run(experiment, run_name=folder.parent.name).info.run_id

    def log(step: int, values: dict[str, float]) -> None:
        client.log_batch(run, [library.entities.Metric(*one, 0, step) for one in values.items()])

    return log, lambda: client.set_terminated(run)


TRACKERS = {"visualdl": _visualdl, "tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
"""Each name is also that of its module, its extra and its folder in the run."""
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


def require_trackers(names: list[str]) -> None:
    for name in names:
        choose(TRACKERS, "train.report_to", name)
        # A folder that an earlier run left would pass for a package.
        if (found := importlib.util.find_spec(name)) is None or found.origin is None:
            raise ConfigError(
                f"The run reports to {name}, which is not installed. "
                f'Install it with `pip install ".[{name}]"`, or change train.report_to or train.visualdl.'
            )


def retire_visualdl(folder: Path, private: Path) -> None:
    """A file that is not rebuilt goes stale, and one from release 0.1.0 holds step times."""
    if (folder / _VISUALDL_FILE).exists():
        with writing(private):
            (folder / _VISUALDL_FILE).replace(private / _VISUALDL_FILE)


class Tracker:
    """One that cannot start stops the run before its first step. One that fails later is dropped, with a warning."""

    def __init__(self, name: str, run: Path) -> None:
        for variable, value in _NO_TELEMETRY.items():
            os.environ.setdefault(variable, value)
        self._name, self._failed = name, False
        try:
            self._log, self._end = TRACKERS[name](importlib.import_module(name), run / name)
        except Exception as error:  # each library has its own
            raise ConfigError(f"{name} cannot be started ({error}). Correct that, or change train.report_to.") from None

    def write(self, row: Mapping[str, Any]) -> None:
        values = {name: one for name, one in row.items() if isinstance(one, int | float) and math.isfinite(one)}
        self._try(self._log, values.pop("step"), values)

    def close(self) -> None:
        self._try(self._end)

    def _try(self, call: Callable[..., object], *arguments: object) -> None:
        try:
            if not self._failed:
                call(*arguments)
        except Exception as error:
            self._failed = True
            complain(f"Warning: {self._name} failed ({error}), and gets no more. metrics.jsonl goes on.")
