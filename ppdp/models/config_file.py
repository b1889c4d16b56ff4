"""Checked access to a model folder's JSON files."""

import json
from pathlib import Path
from typing import Any, Literal

from ppdp.errors import ModelError
from ppdp.models.architecture import Architecture

Format = Literal["paddlenlp", "hf"]

MAX_JSON_BYTES = 2**26
MAX_LABELS = 2**20

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def activation_name(activation: str) -> str:
    return next(name for name, meaning in _ACTIVATIONS.items() if meaning == activation)


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ModelError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, which no model needs; restore the file.")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}); a model folder needs it.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); correct it or download the model again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object; correct it or download the model again.")
    return content


class ConfigFile:
    """A config.json, or an object inside one. A null counts as left out."""

    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self.values, self.origin = values, origin

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def malformed(self, key: str, expected: str) -> ModelError:
        return ModelError(f"{self.origin}: {key} is {self.get(key)!r:.80}, but it should be {expected}; correct it.")

    def unsupported(self, key: str, supported: str) -> ModelError:
        return ModelError(
            f"{self.origin}: {key} is {self.get(key)!r:.80}, which ppdp does not implement. "
            f"Choose a model where it is {supported}."
        )

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise self.malformed(key, "a whole number above 0")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self.malformed(key, "a number above 0")
        return float(value)

    def rate(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < 1:
            raise self.malformed(key, "at least 0 and below 1")
        return float(value)

    def layer_norm_epsilon(self, key: str, default: float) -> float:
        if self.positive(key, default) > 1e-3:
            raise self.unsupported(key, "at most 0.001, the limit of Paddle's LayerNorm")
        return self.positive(key, default)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.malformed(key, "true or false")
        return value

    def activation(self, key: str, default: str) -> str:
        name = str(self.get(key, default))
        if name not in _ACTIVATIONS:
            raise self.unsupported(key, f"one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def section(self, key: str) -> "ConfigFile":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.malformed(key, "an object")
        return ConfigFile(value, f"{self.origin}, {key}")

    def require(self, **implemented: Any) -> None:
        """Refuse each of these options unless it is left out or has the one value that ppdp implements."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                raise self.unsupported(key, "left out" if value is None else json.dumps(value))

    def special_ids(self) -> dict[str, Any]:
        """Architecture's bos_id, eos_ids and pad_id. Old configs write -1 for none."""
        ids = {}
        for role in ("bos", "eos", "pad"):
            value = self.get(f"{role}_token_id", [])
            values = value if isinstance(value, list) else [value]
            if any(type(item) is not int for item in values):
                raise self.malformed(f"{role}_token_id", "a token id")
            ids[role] = tuple(item for item in values if item >= 0)
        return {"bos_id": next(iter(ids["bos"]), None), "eos_ids": ids["eos"], "pad_id": next(iter(ids["pad"]), None)}

    def labels(self) -> tuple[str, ...] | None:
        """The classes of a sequence classifier; None for any other model."""
        if "ForSequenceClassification" not in str(self.get("architectures")):
            return None
        names = self.section("id2label").values
        if not names:
            if self.count("num_labels", 2) > MAX_LABELS:
                raise self.malformed("num_labels", f"at most {MAX_LABELS}")
            return tuple(f"LABEL_{index}" for index in range(self.count("num_labels", 2)))
        if set(names) != {str(index) for index in range(len(names))}:
            raise self.malformed("id2label", "numbered from 0 without gaps")
        return tuple(str(names[str(index)]) for index in range(len(names)))


def refuse_paddlenlp(reasons: dict[str, bool]) -> None:
    """Stop an export that PaddleNLP would load as a different model."""
    for reason, applies in reasons.items():
        if applies:
            raise ModelError(f"PaddleNLP cannot represent this model: {reason}. Export with --format hf.")


def standard_sizes(a: Architecture) -> dict[str, Any]:
    """The sizes under the names that all but Hugging Face's GPT-2 use."""
    return {
        "hidden_size": a.hidden_size,
        "num_hidden_layers": a.num_layers,
        "num_attention_heads": a.num_heads,
        "intermediate_size": a.intermediate_size,
        "max_position_embeddings": a.max_positions,
    }
