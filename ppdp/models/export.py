"""Write a model as a folder that PaddleNLP or transformers loads."""

import json
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppdp.errors import ModelError
from ppdp.models.config_file import Format
from ppdp.models.formats import name_map, write_config
from ppdp.models.naming import NameMap
from ppdp.models.spec import ModelSpec, parameter_shapes
from ppdp.models.weight_files import INDEX_FILE, SINGLE_FILE, write_file

Read = Callable[[str], np.ndarray | None]
Shapes = dict[str, tuple[int, ...]]

MAX_FILE_BYTES = 5 * 10**9


def check_export(spec: ModelSpec, format: Format) -> None:
    """Raise ModelError, with the reason, if the format cannot represent the model."""
    write_config(spec, format)


def write_model(
    spec: ModelSpec,
    read: Read,
    folder: Path,
    format: Format,
    max_file_bytes: int = MAX_FILE_BYTES,
    *,
    eos_id: int | None = None,
) -> None:
    """Write config.json and float32 weights with LoRA folded in, holding one parameter at a time.

    `eos_id`, the tokenizer's, is written if the model has none of its own. config.json comes last, so that a
    folder that has it is complete.
    """
    if eos_id is not None and not spec.architecture.eos_ids:
        spec = replace(spec, architecture=replace(spec.architecture, eos_ids=(eos_id,)))
    config, names = write_config(spec, format), name_map(spec, format)
    folder.mkdir(parents=True, exist_ok=True)
    if taken := [*folder.glob("config.json"), *folder.glob("model*.safetensors*")]:
        raise ModelError(f"{taken[0]} already exists; export to a new folder.")

    shapes = {
        part.name: part.stored_shape(shape)
        for name, shape in parameter_shapes(replace(spec, lora=None)).items()
        for part in names.parts(name)
    }
    files, tensors = _deal_to_files(shapes, max_file_bytes), _stored_tensors(spec, read, names)
    for file_name, held in files.items():
        write_file(folder / file_name, held, tensors, library="pt" if format == "hf" else "np")
    if len(files) > 1:
        weight_map = {name: file_name for file_name, held in files.items() for name in held}
        total = 4 * sum(map(math.prod, shapes.values()))
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})
    _write_json(folder / "config.json", config)


def _deal_to_files(shapes: Shapes, max_file_bytes: int) -> dict[str, Shapes]:
    groups: list[Shapes] = []
    room = 0
    for name, shape in shapes.items():
        size = 4 * math.prod(shape)
        if size > room:
            groups.append({})
            room = max_file_bytes
        groups[-1][name] = shape
        room -= size
    if len(groups) == 1:
        return {SINGLE_FILE: shapes}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}


def _stored_tensors(spec: ModelSpec, read: Read, names: NameMap) -> Iterator[np.ndarray]:
    shapes = parameter_shapes(spec)

    def checked(name: str) -> np.ndarray:
        value = read(name)
        if value is None or value.shape != shapes[name]:
            raise ModelError(
                f"There are no weights of shape {list(shapes[name])} for {name}, so it cannot be exported."
            )
        return np.asarray(value, np.float32)

    for name in parameter_shapes(replace(spec, lora=None)):
        layer, _, kind = name.rpartition(".")
        if name in shapes:
            value = checked(name)
        elif spec.lora and kind == "weight":
            value = (checked(f"{layer}.down.weight") * spec.lora.scale) @ checked(f"{layer}.up.weight")
            value += checked(f"{layer}.base.weight")
        else:
            value = checked(f"{layer}.base.{kind}")
        for part in names.parts(name):
            columns = slice(None) if part.plain_columns is None else part.plain_columns
            yield value[..., columns].T if part.transposed else value[..., columns]
        del value


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(json.dumps(content, indent=2, sort_keys=True) + "\n")
        file.flush()
        os.fsync(file.fileno())
