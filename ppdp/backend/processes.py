"""What a process learns from its launcher, and what a launcher must tell it. Imports no Paddle."""

import ctypes
import os
import signal
import socket
import warnings
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_size: int

    @classmethod
    def from_environment(cls) -> "Launch | None":
        """None for a process that no launcher started."""
        if "PADDLE_TRAINER_ID" not in os.environ:
            return None
        size = int(os.environ.get("PADDLE_TRAINERS_NUM", 1))
        return cls(int(os.environ["PADDLE_TRAINER_ID"]), size, int(os.environ.get("PADDLE_LOCAL_SIZE", size)))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def worker_environments(size: int) -> list[dict[str, str]]:
    """The variables that Paddle's launcher would set for `size` ranks on this host."""
    master = f"{LOOPBACK}:{free_port()}"
    endpoints = [f"{LOOPBACK}:{free_port()}" for _ in range(size)]
    return [
        {
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": str(size),
            "PADDLE_LOCAL_SIZE": str(size),
            "PADDLE_MASTER": master,
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "FLAGS_selected_gpus": str(rank),
        }
        for rank in range(size)
    ]


def die_with_parent() -> None:
    """Has Linux kill this process when its launcher dies, however that happens."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    parent = os.getppid()
    if prctl:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)


def quieten_paddle() -> None:
    """Call before Paddle is imported: its start-up notes would bury ours."""
    os.environ.setdefault("GLOG_minloglevel", "2")
    warnings.filterwarnings("ignore", message="No ccache found")
