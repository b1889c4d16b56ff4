"""A result that is a dictionary for a program, and text for a person."""

from typing import Any


class Printed(dict[str, Any]):
    """The object of a command's `--json`. Printed, it is the command's text."""

    lines: list[str]

    def __str__(self) -> str:
        return "\n".join(self.lines)
