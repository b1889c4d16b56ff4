"""Merge a sharded checkpoint into one model folder for PaddleNLP or Hugging Face."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a step_<N> folder, or a run folder for its newest")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--format", choices=["paddlenlp", "hf"], default="paddlenlp", help="default: paddlenlp")


def run(args: argparse.Namespace) -> None:
    from ppdp.checkpoint.merge import merge
    from ppdp.checkpoint.spent import parse_spent

    spent = parse_spent(merge(args.checkpoint, args.out, args.format), "privacy.json")
    step = "" if spent.steps is None else f", after {spent.steps} steps"
    print(f"Wrote {args.out} ({args.format} format{step}).")
    print(f"Privacy: {spent.summary()}.")
    for earlier in spent.ancestors():
        print(f"Spent before this run, and not included above: {earlier.summary()}.")
