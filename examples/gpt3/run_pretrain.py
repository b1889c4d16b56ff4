"""Trains GPT with differential privacy on any mix of data, sharding, tensor and pipeline parallelism.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/gpt3/run_pretrain.py --config configs/mp.yaml

With no --config, it trains the demo's model on however many processes there are.
"""

import sys
from pathlib import Path

from ppdp.cli.script import run_script

if __name__ == "__main__":
    sys.exit(run_script(Path(__file__).resolve().parents[2] / "configs" / "demo.yaml", __doc__))
