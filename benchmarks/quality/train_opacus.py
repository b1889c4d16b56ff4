"""Trains the Banking77 classifier with Opacus, from the config that ppdp gets. Runs in the peers' environment.

Arguments: the run's config, and the folder to write the model and its privacy.json to.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.quality.plan import read_rows


class Adapter(nn.Module):
    """ppdp's LoRA: one `down` serves all of `layers`, which read the same input, as queries, keys and values do."""

    def __init__(self, layers: list[nn.Linear], rank: int, alpha: float) -> None:
        super().__init__()
        self.layers, self.scale = layers, alpha / rank
        self.down = nn.Linear(layers[0].in_features, rank, bias=False)
        self.ups = nn.ModuleList(nn.Linear(rank, layer.out_features, bias=False) for layer in layers)
        nn.init.normal_(self.down.weight, std=layers[0].in_features ** -0.5)
        for up, layer in zip(self.ups, layers, strict=True):
            nn.init.zeros_(up.weight)
            layer.register_forward_hook(self._add)

    def _add(self, layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        index = self.layers.index(layer)
        if index == 0:
            self._low_rank = self.down(inputs[0]) * self.scale
        return output + self.ups[index](self._low_rank)

    @torch.no_grad()
    def fold_in(self) -> None:
        for up, layer in zip(self.ups, self.layers, strict=True):
            layer.weight += self.scale * up.weight @ self.down.weight


def build_model(config: dict[str, Any]) -> nn.Module:
    settings = config["model"]
    model = AutoModelForSequenceClassification.from_pretrained(
        settings["name_or_path"],
        num_labels=len(config["data"]["labels"]),
        hidden_dropout_prob=settings["dropout"],
        attention_probs_dropout_prob=settings["dropout"],
    )
    model.bert.embeddings.requires_grad_(False)
    model.bert.encoder.requires_grad_(False)
    model.adapters = nn.ModuleList()
    for block in model.bert.encoder.layer:
        attention = block.attention.self
        others = block.attention.output.dense, block.intermediate.dense, block.output.dense
        for layers in [attention.query, attention.key, attention.value], *([layer] for layer in others):
            model.adapters.append(Adapter(layers, **settings["lora"]))
    return model.train()


def train(config: dict[str, Any], out: Path) -> None:
    data, privacy, settings = config["data"], config["privacy"], config["train"]
    torch.set_num_threads(config["parallel"]["threads"])
    torch.manual_seed(settings["seed"])
    tokenizer = AutoTokenizer.from_pretrained(config["model"]["name_or_path"])
    rows = read_rows(Path(data["train"]))
    tokens = tokenizer([row["text"] for row in rows], truncation=True, max_length=data["max_seq_len"]).input_ids
    labels = torch.tensor([data["labels"].index(row[data["label_field"]]) for row in rows])

    model = build_model(config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Adapters' per-example gradients are small, so forming them saves ghost clipping's second backward pass.
    private_model = GradSampleModule(model)
    rate, steps, size = settings["batch_size"] / len(rows), settings["max_steps"], settings["micro_batch_size"]
    noise = get_noise_multiplier(
        target_epsilon=privacy["target_epsilon"],
        target_delta=privacy["delta"],
        sample_rate=rate,
        steps=steps,
        accountant="prv",
    )
    adamw = torch.optim.AdamW(
        trained, lr=config["optimizer"]["learning_rate"], weight_decay=config["optimizer"]["weight_decay"]
    )
    optimizer = DPOptimizer(
        adamw,
        noise_multiplier=noise,
        max_grad_norm=privacy["max_grad_norm"],
        expected_batch_size=settings["batch_size"],
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(adamw, lambda step: 1 - step / steps)
    accountant = PRVAccountant()
    optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(rate))

    for drawn in UniformWithReplacementSampler(num_samples=len(rows), sample_rate=rate, steps=steps):
        drawn.sort(key=lambda index: len(tokens[index]))
        for start in range(0, len(drawn), size):
            chosen = drawn[start : start + size]
            inputs = tokenizer.pad({"input_ids": [tokens[index] for index in chosen]}, return_tensors="pt")
            # BERT's own position ids are [1, T], from which Opacus cannot tell the examples apart.
            positions = torch.arange(inputs.input_ids.shape[1]).repeat(len(chosen), 1)
            logits = private_model(**inputs, position_ids=positions).logits
            nn.functional.cross_entropy(logits, labels[chosen]).backward()
            optimizer.signal_skip_step(start + size < len(drawn))
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()

    for adapter in model.adapters:
        adapter.fold_in()
    del model.adapters
    model.save_pretrained(out)
    spent = {"epsilon": accountant.get_epsilon(privacy["delta"]), "noise_multiplier": noise, "sample_rate": rate}
    spent["steps"] = sum(count for _, _, count in accountant.history)
    (out / "privacy.json").write_text(json.dumps(spent))
    print(f"Trained {sum(parameter.numel() for parameter in trained):,} parameters.")


if __name__ == "__main__":
    train(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
