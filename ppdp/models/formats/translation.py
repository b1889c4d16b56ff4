"""Reads and writes config.json, for any family."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ppdp.errors import ModelError
from ppdp.files import first_problem, read_json
from ppdp.models.architecture import Architecture
from ppdp.models.families import FAMILIES
from ppdp.models.family import Family
from ppdp.models.formats import config_file as terms
from ppdp.models.formats.config_file import MAX_JSON_BYTES, ConfigFile, Format, unsupported
from ppdp.models.spec import ModelSpec


def read_config(folder: Path) -> tuple[Family, ConfigFile, Architecture, list[str]]:
    """Last come the keys that ppdp does not know."""
    path = folder / "config.json"
    if (values := read_json(path, ModelError, MAX_JSON_BYTES)) is None:
        raise ModelError(f"{path} cannot be read, since it is missing. A model folder needs it.")
    families = {model_type: family for family in FAMILIES.values() for model_type in family.config_files}
    try:
        if (model_type := str(values.get("model_type"))) not in families:
            raise unsupported("model_type", values.get("model_type"), f"one of {', '.join(families)}")
        file = families[model_type].config_files[model_type].model_validate(values)
        architecture = file.architecture()
    except ValueError as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else str(error)
        raise ModelError(f"{path}: {problem}.{'' if 'Choose' in problem else ' Correct it.'}") from None
    families[model_type].check_sizes(architecture, str(path))
    return families[model_type], file, architecture, file.unknown_keys(values)


def write_config(
    spec: ModelSpec, format: Format, reading: dict[str, Any] | None = None, dtype: str = "float32"
) -> dict[str, Any]:
    """config.json's content. Refuses a model that the format cannot represent."""
    if format not in ("paddlenlp", "hf"):
        raise ModelError(f"The format {format!r} is unknown; choose paddlenlp or hf.")
    terms.refuse_paddlenlp({f"ppdp writes no {spec.family} for it": format not in FAMILIES[spec.family].formats})
    a = spec.architecture
    config: dict[str, Any] = {
        "vocab_size": a.vocab_size,
        "initializer_range": a.init_std,
        "tie_word_embeddings": a.tied,
        "bos_token_id": a.bos_id,
        "eos_token_id": list(a.eos_ids) if len(a.eos_ids) > 1 else next(iter(a.eos_ids), None),
        "pad_token_id": a.pad_id,
        "torch_dtype" if format == "hf" else "dtype": dtype,
    }
    if spec.labels and spec.causal and a.pad_id is None:
        # Both libraries find a row's last token by the padding id; PaddleNLP's Qwen2 fails without one.
        config["pad_token_id"] = next(iter(a.eos_ids), -1 if format == "paddlenlp" else None)
    if spec.labels:
        config["id2label"] = {str(index): label for index, label in enumerate(spec.labels)}
        config["label2id"] = {label: index for index, label in enumerate(spec.labels)}
    config |= FAMILIES[spec.family].write_config(spec, format)
    if spec.pooling:  # no class of either library takes the mean, so they get the backbone alone
        config["architectures"] = [
            name.replace("ForSequenceClassification", "Model") for name in config["architectures"]
        ]
    own = {name: value for name, value in {"pooling": spec.pooling, "data": reading}.items() if value}
    return config | ({"ppdp": own} if own else {})
