"""Dispatches to a subcommand, and turns a user's mistake into one message and status 2."""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from ppdp.backend.processes import quieten_paddle
from ppdp.console import complain, printable
from ppdp.launch.failures import expected_failure
from ppdp.version import __version__

COMMANDS = (
    "init",
    "train",
    "tune",
    "plan",
    "budget",
    "merge",
    "eval",
    "predict",
    "generate",
    "chat",
    "verify",
    "audit",
    "report",
)


class Parser(argparse.ArgumentParser):
    """argparse's messages quote the arguments as they are."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def exit_status(command: Callable[[], int | None]) -> int:
    quieten_paddle()
    try:
        return command() or 0
    except KeyboardInterrupt:
        complain("Interrupted.")
        return 130
    except Exception as error:
        if (failure := expected_failure(error)) is None:
            raise
        failure.show()
        return failure.status


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("ppdp", description="Differentially private training on PaddlePaddle.")
    parser.add_argument("--version", action="version", version=f"ppdp {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"ppdp.cli.{name}")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    if arguments and arguments[0] in COMMANDS:  # lets flags stand between overrides
        return subparsers.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    return exit_status(lambda: args.run(args))
