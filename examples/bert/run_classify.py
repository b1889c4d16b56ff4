"""Trains a BERT classifier with differential privacy.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/bert/run_classify.py [key=value ...]

With no --config, it uses configs/classify.yaml, whose paths start at the repository's root.
"""

import sys
from pathlib import Path

from ppdp.cli.script import run_script

if __name__ == "__main__":
    sys.exit(run_script(Path(__file__).resolve().parents[2] / "configs" / "classify.yaml", __doc__))
