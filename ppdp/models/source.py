"""Where a run's starting weights come from."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ppdp.config.schema import ModelConfig
from ppdp.models.architecture import with_dropout
from ppdp.models.presets import preset
from ppdp.models.spec import Lora, ModelSpec
from ppdp.placement import Box


@dataclass(frozen=True)
class ModelSource:
    spec: ModelSpec
    folder: Path | None = None

    def read(self, name: str, box: Box | None = None) -> np.ndarray | None:
        return None

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.spec.to_json(), sort_keys=True).encode()).hexdigest()


def load_source(
    config: ModelConfig, labels: list[str] | None, *, tokenizer_vocab: int | None = None, weights: bool = True
) -> ModelSource:
    family, architecture = preset(config.name_or_path, config.sizes, tokenizer_vocab)
    if config.dropout is not None:
        architecture = with_dropout(family, architecture, config.dropout)
    lora = Lora(config.lora.rank, config.lora.alpha) if config.lora else None
    return ModelSource(ModelSpec(family, architecture, tuple(labels) if labels else None, lora))
