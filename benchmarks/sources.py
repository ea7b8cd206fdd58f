"""How fast a backbone that costs nothing is fed, beside a Pillow DataLoader: python benchmarks/sources.py --help.

Both sides decode and resize to 224 × 224, with a worker for each core. gpucopy also makes each image's thumbnail and
luminance. Every time includes listing the files and starting the workers, and is the best of three.
"""

import argparse
import functools
import io
import itertools
import random
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

from PIL import Image
from timing import Results, machine
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision import datasets, transforms

import gpucopy
from gpucopy.hardware import usable_cores
from gpucopy.sources.codecs import decode_file

SIDE, BATCH, DISTINCT, ROUNDS = 224, 64, 40, 3
TRANSFORM = transforms.Compose(
    [transforms.Resize((SIDE, SIDE), transforms.InterpolationMode.BICUBIC), transforms.PILToTensor()]
)

# Name: the format, the sizes that are taken in turn, and the number of files for each core.
CASES = {
    "jpeg-500": ("jpeg", [(500, 375), (375, 500), (500, 333), (500, 400), (480, 360), (512, 384)], 1000),
    "jpeg-1024": ("jpeg", [(1024, 1024)], 260),
    "png-32": ("png", [(32, 32)], 2000),
    "png-256": ("png", [(256, 256)], 400),
    "png-1024": ("png", [(1024, 1024)], BATCH),
}


def free_backbone():
    embedder = gpucopy.Embedder(nn.Flatten(), device="cpu", input_size=SIDE)
    embedder.network.forward = lambda images: images[:, :, 0, 0].float()
    return embedder


class Shards(IterableDataset):
    """As WebDataset reads: each worker streams its own shards."""

    def __init__(self, folder):
        self.paths = sorted(folder.iterdir())

    def __iter__(self):
        worker = get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers]:
            with tarfile.open(path) as archive:
                for member in archive:
                    content = archive.extractfile(member).read()
                    yield TRANSFORM(Image.open(io.BytesIO(content)).convert("RGB"))


def mosaic(photos, size, rng):
    """Photographs side by side at their own scale, since enlarged ones would be quicker to decode than real ones."""
    tile = 224
    canvas = Image.new("RGB", (max(size[0], tile), max(size[1], tile)))
    for corner in itertools.product(range(0, canvas.width, tile), range(0, canvas.height, tile)):
        canvas.paste(Image.open(rng.choice(photos)), corner)
    return canvas.resize(size)


def write_case(folder, photos, kind, sizes, count):
    """The same files as a folder and as tar shards. Returns the distinct ones' bytes."""
    rng, contents = random.Random(0), []
    for size in itertools.islice(itertools.cycle(sizes), DISTINCT):
        file = io.BytesIO()
        mosaic(photos, size, rng).save(file, kind, quality=90)
        contents.append(file.getvalue())
    (folder / "folder" / "class").mkdir(parents=True)
    (folder / "tar").mkdir()
    files = [folder / "folder" / "class" / f"{number:06}.{kind}" for number in range(count)]
    for file, content in zip(files, itertools.cycle(contents)):
        file.write_bytes(content)
    shard_count = 2 * usable_cores()
    for shard in range(shard_count):
        with tarfile.open(folder / "tar" / f"{shard}.tar", "w") as archive:
            for file in files[shard::shard_count]:
                archive.add(file, file.name)
    return contents


def pillow_loader(form, path):
    dataset = datasets.ImageFolder(path, TRANSFORM) if form == "folder" else Shards(path)
    for _ in DataLoader(dataset, BATCH, num_workers=usable_cores()):
        pass


def clock(work):
    """Seconds on the wall, and seconds that this thread computed."""
    wall, thread = time.perf_counter(), time.thread_time()
    work()
    return time.perf_counter() - wall, time.thread_time() - thread


def time_case(results, folder, photos, name):
    kind, sizes, count_per_core = CASES[name]
    count = count_per_core * usable_cores()
    contents = write_case(folder, photos, kind, sizes, count)
    decoding = min(clock(lambda: [len(decode_file(each)) for each in contents])[1] for _ in range(ROUNDS)) / DISTINCT
    for form in "folder", "tar":
        ours = functools.partial(gpucopy.embed, folder / form, free_backbone(), cache=False, progress=False)
        theirs = functools.partial(pillow_loader, form, folder / form)
        rounds = [(*clock(ours), clock(theirs)[0]) for _ in range(ROUNDS)]
        our_seconds, feeding_seconds, their_seconds = map(min, zip(*rounds, strict=True))
        row = {
            "kB": statistics.mean(map(len, contents)) / 1000,
            "gpucopy images/s": count / our_seconds,
            "DataLoader images/s": count / their_seconds,
            "ratio": their_seconds / our_seconds,
            "feeding µs": 1e6 * feeding_seconds / count,
            "decoding µs": 1e6 * decoding,
        }
        results.add(f"{name} {form}", row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEGs of at least 224 × 224 pixels")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--out", default="runs/sources.json")
    arguments = parser.parse_args()
    results = Results(arguments.out, machine=machine("cpu"))
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as scratch:
            time_case(results, Path(scratch), sorted(arguments.photos.rglob("*.jpg")), case)
