"""Writing a tokenizer beside a merged model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from ppdp.data.tokenizing.pieces import MODEL_FILES
from ppdp.data.tokenizing.tokenizer import GENERATION_FILE, Tokenizer

# Both libraries' general class runs tokenizer.json as it is. A family's own class would impose that family's
# usual splitting, which is wrong for, say, a Llama model with a GPT-2 tokenizer.
_CLASSES = {"paddlenlp": "PretrainedTokenizerFast", "hf": "PreTrainedTokenizerFast"}
_PADDLENLP_PIECES = {"LlamaTokenizer": "sentencepiece.bpe.model", "GPTChineseTokenizer": "sentencepiece.model"}


def export_tokenizer(
    tokenizer: Tokenizer,
    folder: Path,
    format: Literal["paddlenlp", "hf"] | str,
    token_types: bool,
    *,
    positions: int | None = None,
    stop_ids: Sequence[int] | None = None,
    pad_id: int | None = None,
) -> None:
    """Writes files from which that library's AutoTokenizer, and `load_tokenizer`, give the same ids.

    `stop_ids` are a language model's own. Its export stops at those, at its source's, and where training ended rows.
    """
    files = tokenizer.files()
    files.pop(GENERATION_FILE, None)
    settings = json.loads(files["tokenizer_config.json"])
    settings["model_input_names"] = ["input_ids", *(["token_type_ids"] if token_types else []), "attention_mask"]
    if positions:
        settings.setdefault("model_max_length", positions)
    if pad_id is not None and (pad := tokenizer.decode([pad_id])) in tokenizer.special_names():
        settings.setdefault("pad_token", pad)
    if "eos_token" in settings:
        settings.setdefault("pad_token", settings["eos_token"])
    if "tokenizer.json" in files:
        description = json.loads(files["tokenizer.json"])
        files |= {name: text.encode() for name, text in _vocabulary_files(description["model"]).items()}
        settings |= _splitting(description) | {"tokenizer_class": _CLASSES[format]}
    elif format == "paddlenlp":
        files[_PADDLENLP_PIECES[settings["tokenizer_class"]]] = files.pop(MODEL_FILES[0])
    files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
    if stop_ids is not None:
        files[GENERATION_FILE] = json.dumps(_generation(tokenizer, stop_ids), indent=2).encode()
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def stop_tokens(tokenizer: Tokenizer, stop_ids: Sequence[int]) -> list[int]:
    """Those of the source's generation settings, the model's own `stop_ids`, and the one that ends rows in training."""
    given = tokenizer.conventions.generation.get("eos_token_id")
    listed = [*(given if isinstance(given, list) else [given]), *stop_ids, tokenizer.eos_id]
    return list(dict.fromkeys(one for one in listed if isinstance(one, int) and one >= 0))


def _generation(tokenizer: Tokenizer, stop_ids: Sequence[int]) -> dict[str, Any]:
    # With `_from_model_config`, transformers would make the file anew from config.json.
    source = {key: value for key, value in tokenizer.conventions.generation.items() if not key.startswith("_")}
    ids = stop_tokens(tokenizer, stop_ids)
    return {"pad_token_id": ids[0], **source, "eos_token_id": ids if len(ids) > 1 else ids[0]} if ids else source


def _vocabulary_files(model: dict[str, Any]) -> dict[str, str]:
    """For code that names a class such as GPTTokenizer or BertTokenizer, which read only these."""
    if model["type"] == "BPE" and not model.get("byte_fallback"):
        merges = "".join(" ".join(pair) + "\n" for pair in model["merges"])
        return {"vocab.json": json.dumps(model["vocab"]), "merges.txt": "#version: 0.2\n" + merges}
    if model["type"] == "WordPiece" and sorted(model["vocab"].values()) == list(range(len(model["vocab"]))):
        return {"vocab.txt": "".join(word + "\n" for word in sorted(model["vocab"], key=model["vocab"].get))}
    return {}


def _splitting(description: dict[str, Any]) -> dict[str, Any]:
    """Settings whose defaults the libraries would otherwise write over those in tokenizer.json."""
    normalizer, splitter = description["normalizer"] or {}, description["pre_tokenizer"] or {}
    settings = {"add_prefix_space": splitter["add_prefix_space"]} if "add_prefix_space" in splitter else {}
    if normalizer.get("type") == "BertNormalizer":
        settings["do_lower_case"] = normalizer["lowercase"]
        settings["strip_accents"] = normalizer["strip_accents"]
        settings["tokenize_chinese_chars"] = normalizer["handle_chinese_chars"]
    return settings
