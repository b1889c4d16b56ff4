"""Continues prompts in batches, with a key-value cache."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import paddle

from ppdp.data.limits import RecordError
from ppdp.errors import ModelError
from ppdp.inference.decoding import BeamSearch, Decoding, Sample, Tokens
from ppdp.models.architecture import Architecture
from ppdp.models.context import Context, KeyValueCache
from ppdp.models.transformer import Transformer

_MOST_ROWS = 128
_CACHE_BYTES = 1 << 29
_TOKENS_AT_ONCE = 1024
"""Prompts go in by pieces, so that attention's memory grows with their length and not its square."""
Search = tuple[Tokens, Sample | BeamSearch]


def check_prompt(prompt: Tokens, a: Architecture) -> Tokens:
    if len(prompt) == 0:
        raise RecordError("The prompt has no tokens; give some text to continue.")
    if len(prompt) >= a.max_positions:
        raise RecordError(
            f"The prompt has {len(prompt)} tokens, and the model {a.max_positions} positions; shorten it."
        )
    if not 0 <= min(prompt) <= max(prompt) < a.vocab_size:
        raise RecordError(f"The prompt has a token outside the model's {a.vocab_size}; use the model's own tokenizer.")
    return prompt


def generate(
    model: Transformer,
    prompts: list[Tokens],
    decoding: Decoding,
    *,
    eos_id: int | None = None,
    other_stops: Sequence[int] = (),
    vocab_size: int | None = None,
    first: int = 0,
) -> list[Tokens]:
    """The new tokens of each sample of each prompt. They end before a stop token, at the limit, or with the positions.

    `vocab_size`, the tokenizer's, keeps a padded vocabulary's spare ids from being chosen. `first` is how many prompts
    the same seed has served before.
    """
    a, count = model.spec.architecture, decoding.num_samples
    searches: list[Search] = []
    for number, prompt in enumerate(prompts, first):
        if decoding.num_beams > 1:
            searches.append((prompt, BeamSearch(decoding, eos_id)))
        else:
            searches += [(prompt, Sample(decoding, eos_id, number * count + one)) for one in range(count)]

    def room(search: Search) -> int:
        return min(decoding.max_new_tokens, a.max_positions - len(search[0]))

    def scores(logits: np.ndarray) -> np.ndarray:
        for stop in other_stops:  # the searches know only one
            logits[:, eos_id], logits[:, stop] = np.maximum(logits[:, eos_id], logits[:, stop]), -np.inf
        return logits[:, :vocab_size]

    position_bytes = 8 * a.num_layers * a.num_kv_heads * a.head_dim
    for steps, group in groupby(sorted(searches, key=lambda search: len(search[0])), room):
        waiting = list(group)
        while waiting and steps:
            rows = min(_MOST_ROWS, _CACHE_BYTES // (position_bytes * (len(waiting[-1][0]) + steps)))
            batch = [waiting.pop() for _ in range(min(max(rows // decoding.num_beams, 1), len(waiting)))]
            _run(model, batch, steps, scores)
    return [tokens for _, search in searches for tokens in search.results]


@paddle.no_grad()
def _run(model: Transformer, batch: list[Search], steps: int, scores: Callable[[np.ndarray], np.ndarray]) -> None:
    """Equal prompts share their first pass, and a row leaves the batch when it ends."""
    prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(tuple(prompt) for prompt, _ in batch))}
    longest = max(map(len, prompts))
    cache = KeyValueCache(np.array([longest - len(prompt) for prompt in prompts]))
    tokens = np.array([prompt[:1] * (longest - len(prompt)) + prompt for prompt in prompts], np.int64)
    running = [(search, prompts[tuple(prompt)], 1) for prompt, search in batch]
    for step in range(1, steps + 1):
        logits, before = scores(_next_logits(model, tokens, cache)), running
        rows: list[int] = []
        running, chosen = [], []
        for search, start, count in before:
            if going := search.advance(logits[start : start + count], step == steps):
                running.append((search, len(rows), len(going)))
                rows += [start + row for row, _ in going]
                chosen += [token for _, token in going]
        if not running:
            return
        if rows != list(range(len(tokens))):
            cache.select(np.array(rows))
        tokens = np.array(chosen, np.int64)[:, None]


def _next_logits(model: Transformer, tokens: np.ndarray, cache: KeyValueCache) -> np.ndarray:
    size = max(_TOKENS_AT_ONCE // len(tokens), 1)
    for start in range(0, tokens.shape[1], size):
        piece = np.ascontiguousarray(tokens[:, start : start + size])
        positions = np.full((len(piece), 1), piece.shape[1] - 1)
        logits = model(paddle.to_tensor(piece), Context(cache=cache), positions)
    return finite(logits.numpy()[:, 0])


def finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise ModelError("The model's logits are not finite; training diverged, so try an earlier checkpoint.")
    return logits
