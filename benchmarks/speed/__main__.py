"""Runs the speed and memory benchmarks, and rewrites their tables and plot in docs/."""

import argparse
import json
from pathlib import Path

from benchmarks.speed.suites import SUITES
from benchmarks.speed.tables import write_docs

RESULTS = Path("out/benchmarks.json")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--peers-python", default=".venv-peers/bin/python", help="has benchmarks/requirements.txt")
    parser.add_argument("--suites", nargs="*", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--rounds", type=int, default=3, help="timed steps of distilgpt2; small models take more")
    args = parser.parse_args()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    for suite in args.suites:
        print(suite)
        results[suite] = dict(SUITES[suite](args.peers_python, args.rounds))
        RESULTS.write_text(json.dumps(results, indent=1))
    write_docs(results)


if __name__ == "__main__":
    main()
