"""Write RUN/report.html: the guarantee in plain words, plots, and verify and audit results."""

import argparse

from ppdp.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_folder", metavar="RUN", help="a run's train.output_dir")
    parser.add_argument("--verify", metavar="FILE", help="a result of `ppdp verify --json` (default: RUN/verify.json)")
    parser.add_argument("--audit", metavar="FILE", help="a result of `ppdp audit --out` (default: RUN/audit.json)")
    parser.add_argument("--title", metavar="TEXT", help="default: the run folder's name")
    parser.add_argument("--description", metavar="TEXT", help="of the data: what it is, and whose")


def run(args: argparse.Namespace) -> None:
    from ppdp.api.evidence import report

    page = report(args.run_folder, verify=args.verify, audit=args.audit, title=args.title, description=args.description)
    say(f"Wrote {page}")
