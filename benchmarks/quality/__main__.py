"""Trains and scores every run of docs/results.md. Run it again to go on after a stop."""

import argparse
import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.quality import plan
from benchmarks.quality.tables import with_tables

ROOT = Path(__file__).resolve().parents[2]
RESULTS, PAGE = ROOT / "benchmarks" / "quality" / "results.json", ROOT / "docs" / "results.md"


def call(log: Path, *command: str | Path) -> None:
    with log.open("a") as file:
        if subprocess.run(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT).returncode:
            sys.exit(f"A step failed; {log} says why.")


def measure(run: plan.Run, data: Path, folder: Path, peers_python: str) -> dict[str, Any]:
    config, model, scores, log = (folder / name for name in ("config.json", "model", "scores.json", "log.txt"))
    settings = plan.config_of(run, data, folder)
    folder.mkdir(parents=True, exist_ok=True)
    config.write_text(json.dumps(settings))
    shutil.rmtree(model, ignore_errors=True)  # left by a run that was stopped while it was scored
    if run.trainer == "ppdp":
        call(log, sys.executable, "-m", "ppdp", "train", config)
        call(log, sys.executable, "-m", "ppdp", "merge", settings["train"]["output_dir"], model, "--format", "hf")
    elif run.trainer == "opacus":
        call(log, peers_python, "-m", "benchmarks.quality.train_opacus", config, model)
    result, scored = asdict(run), settings["model"]["name_or_path"]
    if run.trainer != "untrained":
        spent, scored = json.loads((model / "privacy.json").read_text()), model
        if spent["steps"] != settings["train"]["max_steps"]:
            sys.exit(f"{run.name} was stopped after step {spent['steps']}. Run this again to finish it.")
        if run.epsilon is not None:
            result["privacy"] = {name: spent[name] for name in ("epsilon", "noise_multiplier", "sample_rate", "steps")}
    call(log, peers_python, "-m", "benchmarks.quality.score", config, scored, data, scores)
    result["scores"] = json.loads(scores.read_text())
    shutil.rmtree(model, ignore_errors=True)
    return result


def replace_text(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="holds " + ", ".join(plan.DATA_FILES))
    parser.add_argument(
        "--peers-python",
        default=sys.executable,
        metavar="FILE",
        help="a Python with torch, transformers, opacus and sacrebleu; by default this one",
    )
    parser.add_argument("--seeds", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--work", type=Path, default=ROOT / "out" / "quality", metavar="DIR", help="for run folders")
    args = parser.parse_args()
    if missing := [name for name in plan.DATA_FILES if not (args.data / name).is_file()]:
        parser.error(f"{args.data} lacks {', '.join(missing)}. docs/results.md says where they come from.")
    if not (found := shutil.which(args.peers_python)):
        parser.error(f"There is no program {args.peers_python}. Check --peers-python.")
    args.peers_python = str(Path(found).absolute())  # following the link would leave its environment
    probe = "import sys, importlib.util; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))"
    if subprocess.run([args.peers_python, "-c", probe, "torch", "transformers", "opacus", "sacrebleu"]).returncode:
        parser.error("Give --peers-python a Python that has the packages of benchmarks/requirements.txt.")
    return args


def main() -> None:
    args = parse_arguments()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"settings": plan.SETTINGS, "runs": {}}
    if results["settings"] != plan.SETTINGS:
        sys.exit(f"{RESULTS} was made with other settings. Move it and {args.work} away to start afresh.")
    for run in plan.runs(args.seeds):
        if run.name not in results["runs"]:
            folder = args.work.resolve() / run.name
            results["runs"][run.name] = measure(run, args.data.resolve(), folder, args.peers_python)
            replace_text(RESULTS, json.dumps(results, indent=2) + "\n")
        print(run.name, results["runs"][run.name]["scores"], flush=True)
    replace_text(PAGE, with_tables(PAGE.read_text(encoding="utf-8"), list(results["runs"].values())))


if __name__ == "__main__":
    main()
