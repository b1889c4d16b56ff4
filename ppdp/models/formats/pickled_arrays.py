"""Reads a .pdparams file, which is a pickle, and runs none of it.

The few names that a dictionary of arrays needs get inert stand-ins, and any other is refused. An array's bytes are
passed over and mapped later, so each rank reads only its own slices. That takes the unpickler written in Python.
"""

import math
import mmap
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ppdp.errors import ModelError
from ppdp.models.formats.stored_tensor import FLOAT_TYPES, StoredTensor

MAX_INSTRUCTIONS = 3_000_000
"""About 30 make an array."""
_TYPES = {code[1:]: name for name, code in FLOAT_TYPES.items()}
_PLAIN_INSTRUCTIONS = """
PROTO STOP MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 BINFLOAT SHORT_BINSTRING SHORT_BINBYTES
SHORT_BINUNICODE BINUNICODE BINUNICODE8 EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST APPEND APPENDS SETITEM
SETITEMS MEMOIZE BINPUT LONG_BINPUT BINGET LONG_BINGET GLOBAL STACK_GLOBAL REDUCE BUILD
"""
_LENGTH_BYTES = {pickle.BINSTRING: 4, pickle.BINBYTES: 4, pickle.BINBYTES8: 8}


@dataclass(frozen=True)
class _Span:
    start: int
    size: int


class _Named(dict):
    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, str):  # hashing a deeply nested one would overflow the stack
            raise ValueError("a key is not a name")
        super().__setitem__(key, value)


class _Built:
    """An array or its type, as the arguments and the state that NumPy would get."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": _Built,
    "numpy._core.multiarray._reconstruct": _Built,
    "numpy.ndarray": _Built,
    "numpy.dtype": _Built,
    "collections.OrderedDict": lambda: _Named(),
    "builtins.tuple": lambda pair: pair,
    "__builtin__.tuple": lambda pair: pair,
    "_codecs.encode": lambda text, _: text,
}


class _Instructions:
    """In the place of the unpickler's table. It counts them too."""

    def __init__(self, file: mmap.mmap) -> None:
        self._file, self._left = file, MAX_INSTRUCTIONS
        stock: Any = pickle._Unpickler.dispatch
        self._allowed = {code: stock[code[0]] for code in map(partial(getattr, pickle), _PLAIN_INSTRUCTIONS.split())}
        self._allowed |= {code: partial(self._pass_over, width) for code, width in _LENGTH_BYTES.items()}
        self._allowed[pickle.FRAME] = lambda _: file.read(8)  # a frame is only a hint to read ahead
        self._allowed[pickle.EMPTY_DICT] = lambda reader: reader.append(_Named())

    def __getitem__(self, code: int) -> Callable[[Any], Any]:
        self._left -= 1
        if self._left < 0:
            raise ValueError(f"it has over {MAX_INSTRUCTIONS:,} instructions, which is the limit")
        if bytes([code]) not in self._allowed:
            raise ValueError("it holds more than arrays")
        return self._allowed[bytes([code])]

    def _pass_over(self, width: int, reader: Any) -> None:
        size = int.from_bytes(self._file.read(width), "little")
        reader.append(_Span(self._file.tell(), size))
        self._file.seek(size, 1)


class _Reader(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (stand_in := _STAND_INS.get(f"{module}.{name}")) is None:
            raise ValueError(f"it would run {module:.60}.{name:.60}")
        return lambda *arguments: stand_in(*arguments)  # a new one each time, so the file can alter nothing shared


def _tensor(path: Path, array: _Built) -> StoredTensor:
    _, shape, kind, fortran, data = array.state
    code, little_endian = kind.arguments[0], kind.state[1] in ("<", "|")
    if not (isinstance(code, str) and little_endian and len(shape) <= 8 and all(type(n) is int for n in shape)):
        raise ValueError("an array has an unusual type or shape")
    place, size = (data.start, data.size) if isinstance(data, _Span) else (data, len(data))
    if code in _TYPES and (min(shape, default=0) < 0 or size != math.prod(shape) * int(code[1:])):
        raise ValueError("an array does not have the size of its shape")
    place = place.encode("latin1") if isinstance(place, str) else place
    if not isinstance(place, int | bytes):
        raise ValueError("an array holds objects")
    return StoredTensor(path, place, _TYPES.get(code, code[:20]), tuple(shape), "F" if fortran else "C")


def read_arrays(path: Path) -> Iterator[tuple[str, StoredTensor]]:
    """The arrays of the file's dictionary. Paddle keeps a table of names beside them, and may pair each with a name."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            reader: Any = _Reader(content, encoding="latin1")
            reader.dispatch, room = _Instructions(content), len(content)
            found = reader.load()
        for name, value in dict.items(found):
            if isinstance(array := value[-1] if isinstance(value, tuple) else value, _Built):
                tensor = _tensor(path, array)
                room -= len(tensor.place) if isinstance(tensor.place, bytes) else 0
                if room < -path.stat().st_size:
                    raise ValueError("it repeats its arrays")
                yield name, tensor
    except Exception as error:  # a damaged pickle may raise nearly anything
        cause = error if type(error) is ValueError else "it is missing, cut short or damaged"
        raise ModelError(
            f"{path} is not a plain file of weights ({cause}), and none of it was run. "
            "Download it again, or save the model with safe_serialization=True."
        ) from None
