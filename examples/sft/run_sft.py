"""Fine-tunes a model on prompts and responses with differential privacy.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/sft/run_sft.py [key=value ...]

With no --config, it uses configs/sft.yaml, whose paths start at the repository's root.
"""

import sys
from pathlib import Path

from ppdp.cli.script import run_script

if __name__ == "__main__":
    sys.exit(run_script(Path(__file__).resolve().parents[2] / "configs" / "sft.yaml", __doc__))
