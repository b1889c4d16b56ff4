"""Talk with a model that has a chat template. /clear forgets the conversation; /exit or Ctrl-D ends it."""

import argparse
import contextlib
import importlib
import sys

from ppdp.cli.arguments import add_model, add_overrides
from ppdp.cli.decoding import add_decoding, decoding_options, show
from ppdp.console import complain
from ppdp.errors import DataError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    add_decoding(parser, max_new_tokens=256)
    add_overrides(parser, "parallel.threads=4")


def run(args: argparse.Namespace) -> None:
    from ppdp.api.model import decoding_of
    from ppdp.inference.conversation import Conversation
    from ppdp.inference.text_model import TextModel

    decoding, typed = decoding_of(decoding_options(args)), sys.stdin.isatty()
    conversation = Conversation(TextModel(args.model, args.overrides).require(classifies=False), decoding, args.system)
    if typed:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` line editing
        complain("/clear forgets the conversation. /exit or Ctrl-D ends it.")
    with contextlib.suppress(EOFError):
        while (text := input("> " * typed).strip()) != "/exit":
            try:
                if text == "/clear":
                    conversation.turns.clear()
                elif text:
                    show(conversation.reply(text))
            except DataError as error:
                if not typed:
                    raise
                complain(f"error: {error}")
