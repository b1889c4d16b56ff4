"""Write RUN/report.html: the guarantee in plain words, plots, and verify and audit results."""

import argparse

from ppdp.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_folder", metavar="RUN", help="a run's train.output_dir")
    parser.add_argument("--verify", metavar="FILE", help="a result of `ppdp verify --json` (default: RUN/verify.json)")
    parser.add_argument("--audit", metavar="FILE", help="a result of `ppdp audit --out` (default: RUN/audit.json)")


def run(args: argparse.Namespace) -> None:
    from ppdp.api.evidence import report

    say(f"Wrote {report(args.run_folder, verify=args.verify, audit=args.audit)}")
