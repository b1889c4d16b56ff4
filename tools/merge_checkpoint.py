"""python tools/merge_checkpoint.py CHECKPOINT OUT [--format paddlenlp|hf]: the same as `ppdp merge`."""

import sys

from ppdp.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["merge", *sys.argv[1:]]))
