"""Arguments and output that several subcommands share."""

import argparse
import json
from typing import Any

from ppdp.api.printed import Printed
from ppdp.console import say
from ppdp.files import jsonable


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run, checkpoint, model folder, peft adapter or hub name")


def add_overrides(parser: argparse.ArgumentParser, example: str = "parallel.mp_degree=2") -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=f"such as {example}")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="FILE", help="a YAML config")
    add_overrides(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(jsonable(result)))


def print_result(result: Printed, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        say(*result.lines)
