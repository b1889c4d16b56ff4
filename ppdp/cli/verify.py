"""Check a config's layout against the per-example loop, on a shrunken model and made-up data."""

import argparse

from ppdp.cli.arguments import add_config, add_json, print_json
from ppdp.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_json(parser)
    parser.add_argument("--no-save", action="store_true", help="do not keep the result in the run folder")


def run(args: argparse.Namespace) -> int:
    from ppdp.api.evidence import verified

    result, kept = verified(args.config, args.overrides, save=not args.no_save)
    if args.json:
        print_json(result)
    else:
        say(f"Layout {result['layout']}, on {result['device']}")
        for check in result["checks"]:
            say(f"{'PASS' if check['passed'] else 'FAIL'}  {check['name']}: {check['detail']}")
        if kept:
            say(f"Kept in {kept} for `ppdp report`.")
    return 0 if result["passed"] else 1
