"""Tunes this process, and only then imports Paddle and meets the other ranks."""

import signal
from typing import TYPE_CHECKING

from ppdp.backend.cpu import tune_cpu
from ppdp.backend.processes import Launch, quieten_paddle
from ppdp.config import Config
from ppdp.files import set_signal

if TYPE_CHECKING:
    from ppdp.backend.mesh import Mesh


def join_ranks(config: Config) -> "Mesh":
    quieten_paddle()
    launch = Launch.from_environment()
    tune_cpu(config.parallel.threads, launch.local_size if launch else 1)
    from ppdp.backend.mesh import start_mesh

    # Importing Paddle replaced the handler with one that reports a stop as a crash.
    set_signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    return start_mesh(config.parallel)
