"""The same as `gpucopy checkpoints`, for launchers that want a file: torchrun scripts/evaluate_checkpoints.py ..."""

import sys

from gpucopy.cli import main

sys.exit(main(["checkpoints", *sys.argv[1:]]))
