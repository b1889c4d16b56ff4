"""Finds the rank whose own error ended a run. Its peers see only a closed socket, and call it a timeout."""

import contextlib
import json
import re
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path

from ppdp.errors import UserError

LOST = "lost contact with another rank"
_LOST_PEER = re.compile(r"gloo/transport|tcp_utils|tcp_store|Connection (closed|reset) by|remote process exited")


@dataclass(frozen=True)
class Failure:
    rank: int
    message: str
    status: int
    """2 for a mistake of the user's, otherwise 1."""


class WorkerError(Exception):
    """A rank crashed. The message holds its traceback."""


def lost_a_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | OSError | ValueError) and bool(_LOST_PEER.search(str(error)))


def describe(error: BaseException, rank: int) -> Failure:
    if isinstance(error, UserError):
        return Failure(rank, str(error), 2)
    return Failure(rank, f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}", 1)


def describe_loss(rank: int) -> Failure:
    """Gloo's own words are left out: it calls a closed socket a timeout."""
    return Failure(rank, f"Rank {rank} {LOST}, which crashed, was killed or is cut off. See that rank's log.", 1)


def record(failure: Failure, logs: Path) -> None:
    with contextlib.suppress(OSError):  # the failure may be a full disk
        logs.mkdir(mode=0o700, exist_ok=True)
        (logs / f"failure-{failure.rank}.json").write_text(json.dumps(asdict(failure)))


def first_failure(logs: Path) -> Failure | None:
    for path in sorted(logs.glob("failure-*.json"), key=lambda path: path.stat().st_mtime_ns):
        with contextlib.suppress(ValueError):
            return Failure(**json.loads(path.read_text()))
    return None
