#!/usr/bin/env bash
# The CUDA tests and benchmarks, with random weights and no network: bash benchmarks/gpu.sh [FOLDER]
set -u
cd "$(dirname "$0")/.."
out=${1:-runs}
python -c 'import torch; assert torch.cuda.is_available(), "there is no GPU"' || exit
python -m pytest -q -k cuda tests
tests=$?
python benchmarks/speed.py audit dinov2 inception knn overhead --weights random --out "$out/gpu.json" && exit $tests
