"""The images, features and weights that the sections of speed.py share."""

import functools
import importlib.util
import itertools
import shutil
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from timing import random_dinov2, synthetic_features
from torchvision import transforms

from gpucopy.backbones.dinov2 import MEAN, STD
from gpucopy.resize import resize

DISTINCT_FILES = 2048


def installed(module):
    return importlib.util.find_spec(module) is not None


class Inputs:
    """Real images and features where `--data` has them, synthetic ones elsewhere. Rows say which."""

    def __init__(self, arguments, scratch):
        self.device, self.data, self.scratch = arguments.device, arguments.data, Path(scratch)
        self.weights = random_dinov2(scratch) if arguments.weights == "random" else arguments.weights

    @functools.cached_property
    def images(self):
        """60,000 of 32 × 32 pixels."""
        if self.data:
            return np.concatenate([np.load(self.data / f"cifar10-{split}.npz")["arr_0"] for split in ("train", "test")])
        return np.random.default_rng(0).integers(0, 256, (60_000, 32, 32, 3), dtype=np.uint8)

    @functools.cached_property
    def patch_tokens(self):
        """256 an image: 60,000 class tokens would take a CPU over an hour."""
        local = {"file": self.weights} if self.weights else None
        network = timm.create_model("vit_small_patch14_dinov2", True, pretrained_cfg_overlay=local, img_size=224).eval()
        images = resize(torch.from_numpy(self.images[:235]).permute(0, 3, 1, 2), 224, 224) / 255
        with torch.no_grad():
            batches = transforms.Normalize(MEAN, STD)(images).split(8)
            return torch.cat([network.forward_features(batch)[:, 1:].flatten(0, 1) for batch in batches])

    def features(self, dimensions, *counts):
        """What kind they are, and a set of features for each count."""
        kind, total = "synthetic", sum(counts)
        if self.data and dimensions == 384 and total <= 60_000:
            kind, rows = "CIFAR-10 DINOv2 patch tokens", self.patch_tokens
        elif self.data and dimensions == 1024 and total <= 70_000:
            grey = torch.from_numpy(self.images).float().mean(3) / 255
            kind, rows = "CIFAR-10 grey pixels", torch.cat([grey, grey[-10_000:].flip(2)]).flatten(1)
        else:
            rows = synthetic_features(total, dimensions, self.device, seed=1)
        return kind, [part.to(self.device) for part in rows[:total].split(counts)]

    def folder(self, count, kind):
        """`count` files, among which 2,048 pictures repeat. `kind` is "32 px PNGs" or "mixed JPEGs"."""
        folder = self.scratch / f"{count} {kind}" / "class"
        if folder.exists():
            return folder.parent
        folder.mkdir(parents=True)
        rng = np.random.default_rng(0)
        for number, array in enumerate(self.images[: min(count, DISTINCT_FILES)]):
            image = Image.fromarray(array)
            if kind == "32 px PNGs":
                image.save(folder / f"{number:06}.png")
            else:
                width, height = (rng.uniform(0.8, 1.2, 2) * (500, 375)).astype(int).tolist()
                image.resize((width, height)).save(folder / f"{number:06}.jpg", quality=90)
        originals = itertools.cycle(sorted(folder.iterdir()))
        for number in range(DISTINCT_FILES, count):
            original = next(originals)
            shutil.copy(original, original.with_stem(f"{number:06}"))
        return folder.parent
