#!/usr/bin/env bash
# The CUDA tests and benchmarks, with random weights and no network: bash benchmarks/gpu.sh [FOLDER]
# Install faiss-gpu and flashlib first to have them as peers. Each section writes FOLDER/gpu-SECTION.json.
#
# The goals on an H100 with 16 cores. All are UNMEASURED.
#
#   section       work                                               goal
#   dinov2        a folder of mixed-size JPEGs to features           2x timm, compiled in float16, behind a DataLoader
#   knn           exact k-NN at 10,000 x 50,000 x 384                2x the faster of FAISS-GPU and FlashLib
#   knn           exact k-NN at 50,000 x 1,280,000 x 1,024           5x the faster of them
#   first_run     gpucopy evaluate on 50,000 / 10,000 / 10,000       20 s for the whole process
#   tight_memory  the callback with 3 GB of GPU memory free          it finishes
set -u
cd "$(dirname "$0")/.."
out=${1:-runs}
python -c 'import torch; assert torch.cuda.is_available(), "there is no GPU"' || exit

status=0
python -m pytest -q -k cuda tests || status=1
# A process for each section, so that one's failure or memory does not reach the next.
for section in dinov2 knn first_run tight_memory audit inception overhead; do
    python benchmarks/speed.py "$section" --weights random --out "$out/gpu-$section.json" || status=1
done
exit $status
