"""The entry point of the example scripts, which run alone or under `python -m paddle.distributed.launch`."""

from pathlib import Path

from ppdp.cli import train
from ppdp.cli.arguments import add_overrides
from ppdp.cli.main import Parser, exit_status


def run_script(default_config: Path, description: str | None) -> int:
    parser = Parser(description=description)
    parser.add_argument("--config", default=default_config, metavar="FILE", help=f"by default {default_config.name}")
    add_overrides(parser)
    args = parser.parse_intermixed_args()
    return exit_status(lambda: train.run(args))
