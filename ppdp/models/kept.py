"""A stored model as it describes itself, before any run's settings apply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ppdp.console import some_of
from ppdp.errors import ModelError
from ppdp.models.architecture import Architecture
from ppdp.models.family import Family
from ppdp.models.formats.hub import commit_of, locate
from ppdp.models.formats.peft_files import CONFIG_FILE, WEIGHTS_FILE, Adapter, is_adapter_folder, read_adapter
from ppdp.models.formats.pretrained import PretrainedWeights
from ppdp.models.formats.translation import read_config
from ppdp.models.spec import ModelSpec
from ppdp.placement import Box


class Weights(Protocol):
    """A stored model's weights, with any adapters folded in."""

    @property
    def content(self) -> Sequence[Path | bytes]:
        """All that decides them."""

    @property
    def as_adapter(self) -> Adapter | None:
        """Their body, as adapters over a model that transformers loads, if it is that."""

    def read(self, name: str, box: Box) -> np.ndarray | None:
        """A float32 slice of a parameter, named as in the model without LoRA; None where it starts new."""


@dataclass(frozen=True)
class Kept:
    """A folder, a hub model, an adapter or a checkpoint."""

    name: str
    """With `revision`, it finds these very weights again, from any working folder."""
    revision: str | None
    folders: tuple[Path, ...]
    """Its own and, for an adapter, its base's."""
    family: Family
    architecture: Architecture
    open: Callable[[ModelSpec, list[int] | None], Weights]
    """For a model to train, and the place among its labels of each stored one; None starts a new head."""
    labels: tuple[str, ...] | None
    pooling: Any
    reading: Mapping[str, Any]
    """The data settings that ppdp trained it with, if it did."""
    single_label: bool = True
    warnings: tuple[str, ...] = ()


def find_model(name: str, revision: str | None, weights: bool) -> Kept:
    """In a folder or on the hub. Without `weights`, only an adapter's are downloaded."""
    folders = [locate(name, weights=weights, revision=revision)]
    commit = commit_of(name, folders[0])
    pinned = name if commit else str(folders[0].resolve())
    adapter = Adapter(pinned, commit)
    if is_adapter_folder(folders[0]):
        adapter = read_adapter(folders[0] if (folders[0] / WEIGHTS_FILE).exists() else locate(name, revision=commit))
        try:
            folders.append(locate(adapter.base, weights=weights, revision=adapter.revision))
        except ModelError as error:
            raise ModelError(f"{name} is an adapter, and its {CONFIG_FILE} names a base. {error}") from None
    family, file, architecture, unknown = read_config(folders[-1])
    if adapter.labels and not (adapter.labels[0] == "LABEL_0" and len(file.labels or ()) == len(adapter.labels)):
        file = file.model_copy(update={"labels": adapter.labels})
    warning = (
        f"The config.json of {name} sets {some_of(unknown):.200}, which ppdp does not know. If that changes "
        "what the model computes, do not train it here."
    )
    return Kept(
        pinned,
        commit,
        tuple(folders),
        family,
        architecture,
        partial(PretrainedWeights, folders[-1], file, adapter),
        file.labels,
        file.ppdp.pooling,
        adapter.reading or file.ppdp.data,
        file.problem_type == "single_label_classification",
        (warning,) if unknown else (),
    )
