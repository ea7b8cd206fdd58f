"""gpucopy beside its peers, in one run: python benchmarks/speed.py --help."""

import argparse
import tempfile
from pathlib import Path

import torch
from speed_embedding import backbones, dinov2, inception
from speed_inputs import Inputs
from speed_jobs import audit, first_run, overhead, startup, tight_memory
from speed_search import knn, knn_sizes
from speed_statistics import statistics
from timing import Results, machine

SECTIONS = {
    section.__name__: section
    for section in (
        knn, knn_sizes, statistics, dinov2, inception, backbones, audit, first_run, tight_memory, overhead, startup,
    )
}  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=list(SECTIONS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--data", type=Path, help="the folder that benchmarks/prepare.py filled")
    parser.add_argument("--weights", help="DINOv2-small's weights, or 'random'; by default they are downloaded")
    parser.add_argument("--out", default="runs/speed.json")
    arguments = parser.parse_args()
    results = Results(arguments.out, machine=machine(arguments.device))
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(arguments, scratch)
        for section in arguments.sections:
            SECTIONS[section](inputs, results)


if __name__ == "__main__":
    main()
