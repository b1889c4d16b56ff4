"""Reads settings from YAML and overrides, and turns each mistake into one message."""

import copy
import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from ppdp.config.schema import Config
from ppdp.errors import ConfigError

MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_DEPTH = 16
MAX_CONFIG_VALUES = 100_000
_PAIRS = [("privacy.target_epsilon", "privacy.noise_multiplier"), ("train.max_steps", "train.epochs")]
_REPLACES = {first: second for pair in _PAIRS for first, second in (pair, pair[::-1])}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which PyYAML would let win in silence, and deep or exploding documents."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_CONFIG_DEPTH:
            raise yaml.YAMLError(f"it nests deeper than {MAX_CONFIG_DEPTH} levels")
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if not hasattr(node, "size"):
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            flat = [part for child in children for part in (child if isinstance(child, tuple) else (child,))]
            node.size = 1 + sum(part.size for part in flat)
        if node.size > MAX_CONFIG_VALUES:
            raise yaml.YAMLError(f"it holds more than {MAX_CONFIG_VALUES} values")
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(key.value)
            if key.value == "labels":
                _keep_as_text(value)
        return super().construct_mapping(node, deep)


def _keep_as_text(labels: Any) -> None:
    """Labels such as `yes`, `no` and `01` are names, not booleans or numbers."""
    if isinstance(labels, yaml.SequenceNode):
        for label in labels.value:
            if isinstance(label, yaml.ScalarNode):
                label.tag = "tag:yaml.org,2002:str"


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else " ".join(str(error).split())
        raise ConfigError(f"{source} is not valid YAML ({cause}). Correct it, and save it as UTF-8.") from None


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field.annotation
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _keys(kind, f"{prefix}{name}.")


KNOWN_KEYS = dict(_keys(Config))


def _nearest_key(key: str) -> str:
    same_name = [known for known in KNOWN_KEYS if known.rpartition(".")[2] == key.rpartition(".")[2].lower()]
    return difflib.get_close_matches(key.lower(), same_name or KNOWN_KEYS, n=1, cutoff=0)[0]


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"Unknown setting {key}. Did you mean {_nearest_key(key)}?"
    if problem["type"] == "missing":
        return f"{key} is missing. Add it to the config, or pass {key}=VALUE."
    if problem["type"] == "model_type":
        return f"{key} should be a section of `key: value` lines."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(problem["input"], dict):
        return f"In {key}, {reason}."
    return f"{key} is {problem['input']!r:.80}, but {reason}."


def _override_value(key: str, text: str) -> Any:
    if KNOWN_KEYS.get(key) in (str, str | None) and text not in ("null", "~", ""):
        # Paths and templates are taken as typed, unless quoted to carry an escape such as \n.
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        if not quoted:
            return text
    name = "labels" if key == "data.labels" else "value"
    return _parse(f"{name}: {text}", f"The value of {key}")[name]


def _assign(settings: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if settings.get(section) is None:
            settings[section] = {}
        settings = settings[section]
        if not isinstance(settings, dict):
            raise ConfigError(f"{section} is not a section, so {key} cannot be set. Did you mean {_nearest_key(key)}?")
    settings[name] = value


def build_config(settings: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Settings from nested dictionaries, with `section.key=value` overrides on top."""
    merged = {name: copy.deepcopy(value) for name, value in settings.items() if value is not None}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise ConfigError(f"The override {override!r} is not of the form section.key=value.")
        value = _override_value(key, text)
        _assign(merged, key, value)
        if key in _REPLACES and value is not None:
            _assign(merged, _REPLACES[key], None)
    try:
        return Config.model_validate({"model": {}, "data": {}, "privacy": {}, **merged})
    except ValidationError as error:
        # A misspelt key also leaves a required one missing: report the cause.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise ConfigError(_explain(problem)) from None


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    try:
        with Path(path).expanduser().open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, too large for a config. Pass the YAML file, not the data.")
    settings = _parse(text, str(path))
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} holds no settings. It should have sections such as `model:` and `data:`.")
    return build_config(settings, overrides)


def with_overrides(config: Config, *overrides: str) -> Config:
    return build_config(config.model_dump(), overrides)


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)
