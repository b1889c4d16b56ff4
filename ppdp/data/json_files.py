"""JSON records, one in memory at a time: a line each, in an array, or printed one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ppdp.data.limits import MAX_NESTING, MAX_RECORD_CHARACTERS, TOO_DEEP, TOO_LARGE, RecordError, at_line
from ppdp.data.text_files import TextFile

_BLOCK = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise RecordError("An object has the same key twice. Keep one of them.")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise RecordError(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise RecordError("A number has thousands of digits. Put it in quotes.") from None
    if end - start > MAX_RECORD_CHARACTERS:
        raise RecordError(TOO_LARGE)
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return value, end
        level = [item for items in nested for item in items]
    raise RecordError(TOO_DEEP)


def _invalid(error: json.JSONDecodeError) -> str:
    cause = re.sub(r"( starting)? at$", "", error.msg)  # json's messages quote nothing
    return f"This is not valid JSON ({cause[0].lower()}{cause[1:]}). Correct or remove the record."


def parse_json(text: str) -> Any:
    """One whole value, within the limits."""
    text = text.strip()
    try:
        value, end = _decode(text, 0)
    except json.JSONDecodeError as error:
        raise RecordError(_invalid(error)) from None
    if end < len(text):
        raise RecordError("This is not valid JSON (more follows the value). Write one record a line, with no comma.")
    return value


def read_json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, text in file.lines():
        if text.strip():
            try:
                yield number, parse_json(text)
            except RecordError as error:
                raise at_line(file.path, number, str(error)) from None


class _Cursor:
    def __init__(self, file: TextFile) -> None:
        self._file, self._text, self._place = file, "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._place)
            self._move(space.end() if space else self._place)
            if self._place < len(self._text) or not self._fill():
                return self._text[self._place : self._place + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._place += found
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = _decode(self._text, self._place)
            except RecordError as error:
                raise at_line(self._file.path, line, str(error)) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_short and len(self._text) - self._place > MAX_RECORD_CHARACTERS:
                    raise at_line(self._file.path, line, TOO_LARGE) from None
                line_of_error = line + self._text.count("\n", self._place, error.pos)
                if not (cut_short and self._fill()):
                    raise at_line(self._file.path, line_of_error, _invalid(error)) from None
            else:
                self._move(end)
                return line, value

    def _move(self, place: int) -> None:
        self.line += self._text.count("\n", self._place, place)
        self._place = place

    def _fill(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        held = self._text[self._place :]
        more = self._file.read(max(_BLOCK, len(held)))
        self._text, self._place = held + more, 0
        return bool(more)


def read_json(file: TextFile) -> Iterator[tuple[int, Any]]:
    """The values at the top of the file, with the items of an array in its place."""
    cursor = _Cursor(file)
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.value()
            continue
        while not cursor.take("]"):
            if not cursor.peek():
                raise at_line(file.path, cursor.line, "The file ends inside an array. Copy or save it again.")
            yield cursor.value()
            if not cursor.take(",") and cursor.peek() not in ("]", ""):
                raise at_line(file.path, cursor.line, "This is not valid JSON. Put a comma between records.")
