"""Downloads CIFAR-10 and MNIST, and writes them as the benchmarks read them: python benchmarks/prepare.py data."""

import sys
from pathlib import Path

import numpy as np
from torchvision import datasets

folder = Path(sys.argv[1])
for name, kind in ("cifar10", datasets.CIFAR10), ("mnist", datasets.MNIST):
    for split in "train", "test":
        dataset = kind(folder, train=split == "train", download=True)
        np.savez(folder / f"{name}-{split}.npz", np.asarray(dataset.data), np.asarray(dataset.targets))
