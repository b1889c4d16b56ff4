"""Counts every step that was begun, so that steps lost in a crash still count against privacy."""

import re
from pathlib import Path

from ppdp.errors import CheckpointError
from ppdp.files import make_folder, sync, write_atomically, write_synced, writing

LEDGER_FILE = "ledger.txt"
EVALUATIONS_FILE = "evaluations.txt"
"""A second ledger, of the holdout's evaluations."""
_CARRIED = re.compile(rb"\A(?:\xef\xbb\xbf)?carried ([0-9]{1,18})\r?\n")


class Ledger:
    """A text file with a line for each attempt, after an optional first line `carried N`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._counted_bytes = 0
        self._count = 0
        self._torn = False

    @property
    def steps_taken(self) -> int:
        """Every attempt, inherited ones included. A torn or unreadable line counts as an attempt."""
        self._recount_if_changed()
        return self._count

    def record(self, step: int) -> None:
        """Call it before the step: it returns once the line is on disk."""
        self._recount_if_changed()
        line = b"\n" * self._torn + b"step %d\n" % step
        with writing(self.path):
            make_folder(self.path.parent)
            write_synced(self.path, line, "ab")
            if not self._counted_bytes:
                sync(self.path.parent)
        self._counted_bytes += len(line)
        self._count += 1
        self._torn = False

    def start(self, carried: int) -> None:
        """Notes attempts made in another folder. Calling it again does not add them twice, or lower them."""
        before, attempts = self._read()
        if carried > before:
            # Replaced whole, since a torn number would read as a smaller one.
            write_atomically(self.path, b"carried %d\n" % carried + attempts)
            self._counted_bytes = -1

    def charge_up_to(self, count: int) -> None:
        """Adds the steps of noise blocks that were begun and will never be taken."""
        carried, _ = self._read()
        self.start(carried + count - self.steps_taken)

    def _read(self) -> tuple[int, bytes]:
        try:
            text = self.path.read_bytes()
        except FileNotFoundError:
            return 0, b""
        except OSError as error:
            raise CheckpointError(f"Cannot read the ledger {self.path}: {error.strerror}. Restore access.") from None
        header = _CARRIED.match(text)
        return (int(header[1]), text[header.end() :]) if header else (0, text)

    def _recount_if_changed(self) -> None:
        with writing(self.path):
            size = self.path.stat().st_size if self.path.exists() else 0
        if size != self._counted_bytes:
            carried, attempts = self._read()
            self._torn = bool(attempts) and not attempts.endswith(b"\n")
            self._count = carried + attempts.count(b"\n") + self._torn
            self._counted_bytes = size


def charged_steps(attempts: int, step: int, block: int, same_streams: bool) -> int:
    """The count from which a launch goes on after `step`, such that each `block` of it holds at most one begun block.

    A block that is left counts whole, and so does the unused start of one that is entered in the middle.
    """
    attempts = max(attempts, step)
    if same_streams and (attempts - step) % block == 0:
        return attempts
    return attempts + -attempts % block + step % block
