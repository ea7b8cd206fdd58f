"""Small seeded data for the tests."""

import io
import struct
import tarfile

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


def cut_outs(count, side=32, seed=0):
    """RGBA scenes of which only a soft-edged disc is opaque."""
    radii = np.hypot(*np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j])
    alpha = (np.clip(7 - 10 * radii, 0, 1) * 255).astype(np.uint8)
    return np.stack([np.dstack([image, alpha]) for image in scenes(count, side, seed)])


def encoded(image, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(image).save(file, kind)
    return file.getvalue()


def write_tar(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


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
