"""Label each row of a file with a classifier."""

import argparse

from ppdp.cli.arguments import add_model, add_overrides
from ppdp.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("input", metavar="INPUT", help="rows in any format that training reads; they need no label")
    parser.add_argument("--output", required=True, metavar="FILE", help="a new .jsonl, .csv or .tsv file")
    add_overrides(parser, "data.text_field=note")


def run(args: argparse.Namespace) -> None:
    from ppdp.api.model import load

    count = load(args.model, args.overrides).predict_file(args.input, args.output)
    say(f"Wrote {count:,} rows to {args.output}.")
