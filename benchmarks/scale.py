"""Time and peak memory as the data grows, and runs that are killed: python benchmarks/scale.py --help.

Each measurement runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
import torch.distributed as dist
from PIL import Image
from timing import Results, machine, synthetic_features, timed

import gpucopy
from gpucopy import distributed
from gpucopy.resize import thumbnails


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


class AnonymousMemory:
    """Samples the bytes of this process that no file backs, which the system cannot take back (Linux only)."""

    def __enter__(self):
        self.start = self.peak = self._read()
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_done.set()
        self._thread.join()

    def _watch(self):
        while not self._is_done.wait(0.02):
            self.peak = max(self.peak, self._read())

    @staticmethod
    def _read():
        status = Path("/proc/self/status").read_text()
        return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))


def vectors(count, dimensions, seed):
    rows = torch.empty(count, dimensions)
    for number, part in enumerate(rows.split(5000)):
        part[:] = synthetic_features(len(part), dimensions, "cpu", seed + number, "shallow")
    return rows


def evaluate_features(count, others):
    sets = {1: count, 10_000: others, 20_000: others}
    train, heldout, generated = (vectors(size, 384, seed) for seed, size in sets.items())
    generated[: others // 20] = train[: others // 20] + 0.01
    seconds, report = timed(lambda: gpucopy.evaluate(generated, train=train, heldout=heldout, device="cpu"), 0)
    size = (count + 2 * others) * 384 * 4 / 1e9
    return {"seconds": seconds, "features GB": size, "peak GB": peak_gigabytes(), "copy rate": report.copy_rate}


def features(results, _, sizes=((128_000, 5000), (1_280_000, 5000), (128_000, 50_000))):
    for count, others in sizes:
        results.add(f"evaluate {count} / {others} / {others}", alone(evaluate_features, count, others))


def million(results, scratch):
    features(results, scratch, [(1_280_000, 50_000)])


def write_features(path, count):
    """Written piece by piece, so that they need not fit in memory."""
    rows = np.lib.format.open_memmap(path, "w+", np.float32, (count, 384))
    for start in range(0, count, 100_000):
        rows[start : start + 100_000] = vectors(min(100_000, count - start), 384, 100_000 + start // 5000)
    rows.flush()


def evaluate_file(path, is_loaded=False, others=10_000):
    heldout, generated = (vectors(others, 384, seed) for seed in (10_000, 20_000))
    generated[: others // 20] = torch.tensor(np.load(path, "r")[: others // 20]) + 0.01
    train = np.load(path) if is_loaded else path
    with AnonymousMemory() as memory:
        seconds, report = timed(lambda: gpucopy.evaluate(generated, train=train, heldout=heldout, device="cpu"), 0)
    row = {"seconds": seconds, "GB not file-backed": memory.peak / 1e9, "copy rate": report.copy_rate}
    return row, (report.metrics(), [(copy.index, copy.source, copy.score) for copy in report.copies])


def disk(results, scratch, count=500_000):
    """Training features in an .npy file, beside the same features in memory."""
    write_features(path := scratch / "features.npy", count)
    (on_disk, report), (in_memory, expected) = (alone(evaluate_file, path, is_loaded) for is_loaded in (False, True))
    results.add(f"evaluate {count} in memory / 10000 / 10000", in_memory)
    results.add(f"evaluate {count} on disk / 10000 / 10000", on_disk | {"same report": report == expected})


def five_million(results, scratch, count=5_000_000):
    """Needs 8 GB of disk in the temporary folder."""
    alone(write_features, path := scratch / "features.npy", count)
    results.add(f"evaluate {count} on disk / 10000 / 10000", alone(evaluate_file, path)[0])


def evaluate_on_rank(path, rank, size, others=10_000):
    """As the command does under torchrun, on one thread."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{path}.{size}.store", distributed.TIMEOUT, world_size=size, rank=rank)
    heldout, generated = (vectors(others, 384, seed) for seed in (10_000, 20_000))
    train = np.load(path, "r")
    generated[: others // 20] = torch.tensor(train[:: len(train) // (others // 20)][: others // 20]) + 0.01
    with distributed.together(group=dist.group.WORLD), AnonymousMemory() as memory:
        start = time.perf_counter()
        reference = gpucopy.Reference(train=path, heldout=heldout, device="cpu")
        report = reference.evaluate(generated)
        seconds = time.perf_counter() - start
    dist.destroy_process_group()
    row = {"seconds": seconds, "rows held": len(reference.train.features), "copy rate": report.copy_rate}
    return row | {"GB added, not file-backed": (memory.peak - memory.start) / 1e9}, report.to_dict()


def ranks(results, scratch, count=1_000_000):
    """Two processes that divide the training set, beside one that has it all."""
    alone(write_features, path := scratch / "features.npy", count)
    row, expected = alone(evaluate_on_rank, path, 0, 1)
    results.add(f"evaluate {count} / 10000 / 10000, one process", row)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        shared = list(pool.map(evaluate_on_rank, [path] * 2, range(2), [2] * 2))
    for rank, (row, report) in enumerate(shared):
        row["fields that differ"] = [name for name in report if report[name] != expected[name]]
        row |= {f"{name} differs by": abs(report[name] - expected[name]) for name in ("ct", "modified_ct")}
        results.add(f"evaluate {count} / 10000 / 10000, rank {rank} of two", row)


def precision_and_recall(count):
    generated, real = (vectors(count, 1024, seed) for seed in (1, 1000))
    work = gpucopy.precision_recall
    before = peak_gigabytes()
    return {
        "seconds": timed(lambda: work(generated, real=real, device="cpu"), 0)[0],
        "extra GB": peak_gigabytes() - before,
    }


def balls(results, _):
    results.add("precision and recall, 50000 x 50000 x 1024", alone(precision_and_recall, 50_000))


def write_images(folder, count, seed=0):
    folder.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        noise = rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{number}.png", compress_level=0)


def embed_folder(folder, weights):
    embedder = gpucopy.Embedder("test_resnet", weights=weights, device="cpu", batch_size=256)
    embedder.prepare, embedder.input_size = thumbnails, (32, 32)
    embedder(torch.zeros(256, 3, 32, 32, dtype=torch.uint8))
    with AnonymousMemory() as memory:
        seconds, _ = timed(lambda: gpucopy.embed(folder, embedder), 0)
    return {"seconds": seconds, "MB added": (memory.peak - memory.start) / 1e6}


def folder(results, scratch):
    """With timm's smallest network at 32 × 32. A real backbone makes the cache's gain far larger."""
    torch.save(timm.create_model("test_resnet").state_dict(), weights := scratch / "tiny.pt")
    for count in 20_000, 200_000:
        write_images(scratch / str(count), count)
        for run in "first", "second":
            results.add(f"folder of {count}, {run} run", alone(embed_folder, scratch / str(count), weights))


def kills(results, scratch):
    command = [sys.executable, "-m", "gpucopy", "evaluate", "--config", "fast"]
    for seed, (role, count) in enumerate({"train": 12_000, "generated": 2000}.items()):
        write_images(scratch / role, count, seed)
        command += [f"--{role}", str(scratch / role)]
    clean = [*command, "--cache", "false", "--out", scratch / "clean"]
    seconds, _ = timed(lambda: subprocess.run(clean, check=True, capture_output=True), 0)
    command += ["--out", scratch / "killed"]
    for moment in sorted(random.Random(0).uniform(0.2, 0.7) for _ in range(6)):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            time.sleep(moment * seconds)
            process.kill()
    subprocess.run(command, check=True, capture_output=True)
    clean, killed = (json.loads((scratch / name / "report.json").read_text()) for name in ("clean", "killed"))
    results.add("six runs killed at random, then one left alone", {"same report": clean == killed})


if __name__ == "__main__":
    sections = {each.__name__: each for each in (features, million, disk, five_million, ranks, balls, folder, kills)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=list(sections))
    parser.add_argument("--out", default="runs/scale.json")
    arguments = parser.parse_args()
    results = Results(arguments.out, machine=machine("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GPUCOPY_CACHE"] = f"{scratch}/cache"
        for section in arguments.sections:
            sections[section](results, Path(scratch))
