"""Tunes a model on chosen and rejected answers with differential privacy, each pair clipped as one.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/dpo/run_dpo.py [key=value ...]

With no --config, it uses configs/dpo.yaml, whose paths start at the repository's root.
"""

import sys
from pathlib import Path

from ppdp.cli.script import run_script

if __name__ == "__main__":
    sys.exit(run_script(Path(__file__).resolve().parents[2] / "configs" / "dpo.yaml", __doc__))
