"""How fast each source format is read, beside a DataLoader and a bare Pillow loop: python benchmarks/sources.py --help.

With the pixels backbone, whose only work is a resize to 32 × 32, so this is the most that a backbone can be fed.
"""

import argparse
import functools
import io
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
from PIL import Image
from timing import Results, machine, timed
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import gpucopy
from gpucopy.hardware import usable_cores

STEPS = transforms.Compose(
    [transforms.Resize((32, 32), transforms.InterpolationMode.BICUBIC), transforms.PILToTensor()]
)


def write_forms(folder, pictures, suffix):
    """Every form of the same pictures, by name."""
    (images := folder / "images" / "class").mkdir(parents=True)
    files = [images / f"{number:06}.{suffix}" for number in range(len(pictures))]
    with zipfile.ZipFile(folder / "a.zip", "w") as zipped, tarfile.open(folder / "a.tar", "w") as tarred:
        for picture, file in zip(pictures, files, strict=True):
            picture.save(file, quality=90)
            zipped.write(file, file.name)
            tarred.add(file, file.name)
    table = pyarrow.table({"image": [file.read_bytes() for file in files]})
    pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=100)
    array = np.stack(pictures)
    np.savez(folder / "a.npz", array)
    np.savez_compressed(folder / "compressed.npz", array)
    forms = {name: folder / f"a.{name}" for name in ("zip", "tar", "parquet", "npz")}
    forms |= {"compressed npz": folder / "compressed.npz", "array": array}
    return {"folder": images.parent, "Dataset": datasets.ImageFolder(images.parent), **forms}, files


def time_size(results, folder, images, side, suffix):
    forms, files = write_forms(folder, [Image.fromarray(image).resize((side, side)) for image in images], suffix)
    dataset, contents = datasets.ImageFolder(forms["folder"], STEPS), [file.read_bytes() for file in files]
    ways = {
        name: functools.partial(gpucopy.embed, form, "pixels", cache=False, progress=False)
        for name, form in forms.items()
    }
    for workers in 0, usable_cores():
        ways[f"DataLoader, {workers} workers"] = functools.partial(list, DataLoader(dataset, 64, num_workers=workers))
    ways["Pillow's decoding alone, one core"] = lambda: [Image.open(io.BytesIO(each)).load() and 0 for each in contents]
    rates = {name: round(len(images) / timed(way, budget=3)[0]) for name, way in ways.items()}
    results.add(f"images a second, {side} px {suffix}", rates)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/prepare.py filled")
    parser.add_argument("--out", default="runs/sources.json")
    arguments = parser.parse_args()
    results, cifar = (
        Results(arguments.out, machine=machine("cpu")),
        np.load(arguments.data / "cifar10-test.npz")["arr_0"],
    )
    with tempfile.TemporaryDirectory() as scratch:
        for count, side, suffix in (10_000, 32, "png"), (1000, 256, "jpg"), (100, 1024, "jpg"):
            time_size(results, Path(scratch, str(side)), cifar[:count], side, suffix)
