"""What `generate` and `chat` share: how tokens are chosen, and how a model's text is shown."""

import argparse
import re
import sys
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_decoding(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    parser.add_argument("--num-beams", type=int, default=1, metavar="N", help="search with N beams; they do not sample")
    parser.add_argument(
        "--no-repeat-ngram-size",
        type=int,
        default=0,
        metavar="N",
        help="no run of N new tokens comes twice; 3 ends loops",
    )
    parser.add_argument("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help="default: %(default)s")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--temperature", type=float, default=1.0, metavar="T", help="default: 1; 0 is greedy")
    choice.add_argument("--greedy", action="store_true", help="always take the likeliest token")
    parser.add_argument(
        "--top-k", type=int, default=50, metavar="K", help="sample among the K likeliest; default: 50; 0: all"
    )
    parser.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="and among those that make up P of their mass"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")


def decoding_options(args: argparse.Namespace) -> dict[str, Any]:
    names = "max_new_tokens", "top_k", "top_p", "seed", "num_beams", "no_repeat_ngram_size"
    return {name: getattr(args, name) for name in names} | {"temperature": 0.0 if args.greedy else args.temperature}


def show(text: str) -> None:
    """A model can emit any character; a terminal must not obey it."""
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTERS.sub("\ufffd", text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), flush=True)
