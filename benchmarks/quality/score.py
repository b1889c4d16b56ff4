"""Scores a Hugging Face model on a test split. Runs in the peers' environment, so no trainer marks its own work.

Arguments: the run's config, the model, the data folder, and the JSON file to write.
"""

import json
import math
import sys
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from typing import Any

import sacrebleu
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.quality import plan

ROWS_AT_ONCE = 32


def score_banking77(config: dict[str, Any], model_name: str, data: Path) -> dict[str, float]:
    labels = config["data"]["labels"]
    tokenizer = AutoTokenizer.from_pretrained(config["model"]["name_or_path"])
    model = AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=len(labels)).eval()
    rows = sorted(plan.read_rows(data / plan.BANKING_TEST), key=lambda row: len(tokenizer.tokenize(row["text"])))
    correct = 0
    for start in range(0, len(rows), ROWS_AT_ONCE):
        batch = rows[start : start + ROWS_AT_ONCE]
        texts, limit = [row["text"] for row in batch], config["data"]["max_seq_len"]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        predicted = model(**inputs).logits.argmax(-1).tolist()
        correct += sum(labels[number] == row["category"] for number, row in zip(predicted, batch, strict=True))
    return {"accuracy": 100 * correct / len(rows)}


def score_e2e(config: dict[str, Any], model_name: str, data: Path) -> dict[str, float]:
    tokenizer = AutoTokenizer.from_pretrained(config["model"]["name_or_path"], padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(model_name).eval()
    template, rows = config["data"]["prompt_template"], plan.read_rows(data / plan.E2E_TEST)
    pairs = [(template.replace("{prompt}", row["mr"]), row["ref"]) for row in rows]
    return {"perplexity": perplexity(model, tokenizer, pairs), "bleu": bleu(model, tokenizer, pairs)}


def perplexity(model: Any, tokenizer: Any, pairs: list[tuple[str, str]]) -> float:
    """Per token of the response and its end-of-text, as the sft recipe defines it."""
    total, count = 0.0, 0
    for prompt, response in plan.evenly_spaced(pairs, plan.REFERENCES_SCORED):
        targets = [*tokenizer.encode(response), tokenizer.eos_token_id]
        tokens = torch.tensor([tokenizer.encode(prompt) + targets[:-1]])
        logits = model(tokens, logits_to_keep=len(targets)).logits[0]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum").item()
        count += len(targets)
    return math.exp(total / count)


def bleu(model: Any, tokenizer: Any, pairs: list[tuple[str, str]]) -> float:
    references = defaultdict(list)
    for prompt, response in pairs:
        references[prompt].append(response)
    prompts = sorted(plan.evenly_spaced(list(references), plan.MRS_SCORED), key=len)
    outputs = []
    for start in range(0, len(prompts), ROWS_AT_ONCE):
        inputs = tokenizer(prompts[start : start + ROWS_AT_ONCE], padding=True, return_tensors="pt")
        end = tokenizer.eos_token_id
        tokens = model.generate(
            **inputs, do_sample=False, max_new_tokens=plan.MAX_NEW_TOKENS, eos_token_id=end, pad_token_id=end
        )
        outputs += tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    # sacrebleu takes one list for each n-th reference, with None where a prompt has fewer.
    streams = list(zip_longest(*(references[prompt] for prompt in prompts)))
    return sacrebleu.corpus_bleu([" ".join(text.split()) for text in outputs], streams).score


if __name__ == "__main__":
    config_file, model_name, data, out = sys.argv[1:]
    config = json.loads(Path(config_file).read_text())
    torch.set_num_threads(config["parallel"]["threads"])
    torch.manual_seed(config["train"]["seed"])  # for the head of an untrained classifier
    score = score_banking77 if config["recipe"] == "classify" else score_e2e
    with torch.inference_mode():
        Path(out).write_text(json.dumps(score(config, model_name, Path(data))))
