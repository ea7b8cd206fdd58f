"""Small seeded data for the tests."""

import struct

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate


def scenes(count, side=32, seed=0):
    """uint8 NHWC pictures with structure at several scales, as photographs have."""
    generator = torch.Generator().manual_seed(seed)
    layers = [
        torch.randn(count, channels, grid, grid, generator=generator) for channels, grid in ((3, 3), (1, 6), (1, 12))
    ]
    total = sum(
        weight * interpolate(layer, side, mode="bicubic") for weight, layer in zip((25, 25, 14), layers, strict=True)
    )
    return (total + 128).clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous().numpy()


def write_folder(folder, images, pattern="{}.png"):
    for number, image in enumerate(images):
        path = folder / pattern.format(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


def write_mnist(root, grey):
    """Where torchvision looks for it."""
    (raw := root / "MNIST" / "raw").mkdir(parents=True, exist_ok=True)
    for split in "train", "t10k":
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, *grey.shape) + grey.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, len(grey)) + bytes(len(grey)))


def as_pixels(images):
    """What the pixels backbone must give for 32 × 32 images."""
    return torch.from_numpy(np.asarray(images)).permute(0, 3, 1, 2).flatten(1).float() * (1 / 255)
