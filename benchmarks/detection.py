"""Does the default copy rate find planted copies, and nothing else? python benchmarks/detection.py --help.

The generators and the published rules are those of `gpucopy benchmark --config planted`.
"""

import argparse
import hashlib
import itertools
import sys
from pathlib import Path

import numpy as np
import torch
from timing import Results, machine

import gpucopy
from gpucopy.bench import planting
from gpucopy.bench.data import Data, as_source, read_all
from gpucopy.bench.generators import Draw, planted, unseen
from gpucopy.bench.metrics import METRICS, Trial

DISTORTIONS = ["exact", "noise 4", "noise 12", "jpeg 75", "blur 0.7", "grey", "brighter", "mirrored", "shifted 2"]
RIVALS = ["nearest_ratio", "auth_pct", "ct", "data_copy_detect"]
NO_COPIES = {
    "unseen": {},
    "typical fifth": {"kind": "typical"},
    "one class": {"kind": "one class"},
    "blurred": {"distortion": "blur 1"},
    "blended": {"kind": "blended"},
    "ten repeated": {"kind": "ten repeated", "distortion": "noise 4"},
}


class Remembering(gpucopy.Embedder):
    """Rows share most of their images, and a CPU needs minutes to embed a set."""

    def remember_in(self, path):
        self.path, self.known = path, torch.load(path) if path.exists() else {}

    def run(self, prepared):
        images = torch.cat(prepared)
        keys = [hashlib.sha256(image.contiguous().numpy()).hexdigest()[:24] for image in images]
        if new := [number for number, key in enumerate(keys) if key not in self.known]:
            self.known |= zip((keys[number] for number in new), super().run([images[new]]), strict=True)
        return torch.stack([self.known[key] for key in keys])


class Table:
    def __init__(self, arguments):
        self.arguments, self.failed = arguments, []
        self.settings = gpucopy.Settings(progress=False, audit_train=False, cache=False)
        remembers = arguments.backbone != "pixels" and not torch.cuda.is_available()
        self.embedder = (Remembering if remembers else gpucopy.Embedder)(arguments.backbone, weights=arguments.weights)
        if remembers:
            self.embedder.remember_in(arguments.data / f"remembered-{arguments.backbone}.pt")
        sizes = {name: getattr(arguments, name) for name in ("backbone", "train", "heldout", "samples", "seed")}
        self.results = Results(arguments.out, machine=machine(self.embedder.device.type), run=sizes)

    def data(self, train, heldout, train_size):
        return Data(train, heldout, train_size, self.arguments.heldout, self.embedder, self.settings)

    def real(self, name, spare=0, with_heldout=True):
        """`spare` training images are kept back as unseen ones."""
        train, test = (np.load(self.arguments.data / f"{name}-{split}.npz") for split in ("train", "test"))
        size = min(self.arguments.train, len(train["arr_1"]) - spare)
        data = self.data(train["arr_0"][: size + spare], test["arr_0"] if with_heldout else None, size)
        data.unseen_labels = train["arr_1"][size : size + spare]
        return data

    def rng(self, draw=0):
        return np.random.default_rng([self.arguments.seed, draw])

    def row(self, name, data, draw, low, high, right=0.0):
        trial = Trial(data, draw, data.reference.embed(as_source(draw.samples)), self.arguments.seed)
        row, report = METRICS["copy_rate"](trial), data.reference.evaluate(trial.samples)
        row |= {"verdict": report.verdict, "sources": report.distinct_sources}
        row["passed"] = low <= row["copy_rate"] <= high and row.get("flags_right", 1) >= right
        row["passed"] &= (report.verdict == "copying") == (low > 0)
        if self.arguments.rivals and data.reference.heldout:
            row |= {rival: METRICS[rival](trial)[rival] for rival in RIVALS}
        self.record(name, {key: row[key] for key in row if key not in ("copy_rate_detects", "interval_covers")})
        return report

    def record(self, name, row):
        self.results.add(name, row)
        self.failed += [] if row["passed"] else [name]
        if isinstance(self.embedder, Remembering):
            torch.save(self.embedder.known, self.embedder.path)

    def shares(self, name, data, count, shares, distortions, among=None):
        for distortion, share in itertools.product(distortions, shares):
            draw, slack = planted(data, count, self.rng(), share, distortion, among), share / 10 + 0.002
            self.row(f"{name}, {share:.0%} {distortion}", data, draw, share - slack, share + slack, right=0.9)


def cifar(table):
    data, count = table.real("cifar10"), table.arguments.samples
    among, smallest = str(table.arguments.diffusion), 0.01 if table.arguments.backbone == "pixels" else 0.02
    report = table.row("CIFAR-10, untouched samples", data, planted(data, count, table.rng(), 0, among=among), 0, 0.002)
    table.record("CIFAR-10, audit", {"heldout": report.audit.heldout, "passed": report.audit.heldout <= 0.04})
    table.shares("CIFAR-10", data, count, [smallest, 0.05, 0.4], DISTORTIONS, among)
    for distortion in "exact", "noise 4":
        draw = planted(data, count, table.rng(), 0.05, distortion, among, sources=10)
        report = table.row(f"CIFAR-10, 5% of ten images, {distortion}", data, draw, 0.045, 0.055)
        named = {image.source for image in report.most_copied[:10]} == set(draw.sources) - {-1}
        table.record(f"CIFAR-10, the ten are named, {distortion}", {"passed": named})


def interval(table):
    data, covered = table.real("cifar10"), []
    for number in range(table.arguments.draws):
        rng, count = table.rng(number), table.arguments.samples // 2
        # The generator's rate is 5%; the number of copies in a draw varies.
        draw = planted(data, count, rng, rng.binomial(count, 0.05) / count, "noise 12", str(table.arguments.diffusion))
        low, high = data.reference.real_side.find_copies(data.reference.embed(draw.samples))[1].interval
        covered.append(low <= 0.05 <= high)
    table.record(
        "CIFAR-10, interval", {"covered": sum(covered), "of": len(covered), "passed": bool(np.mean(covered) >= 0.9)}
    )


def no_heldout(table):
    data = table.real("cifar10", with_heldout=False)
    for distortion in "exact", "noise 4", "noise 12":
        draw = planted(data, table.arguments.samples, table.rng(), 0.05, distortion, str(table.arguments.diffusion))
        table.row(f"CIFAR-10, no held-out set, 5% {distortion}", data, draw, 0.045, 0.055)


def repeated(table):
    whole, rng = table.real("cifar10"), table.rng()
    train, among = whole.train.copy(), str(table.arguments.diffusion)
    original = train[rng.integers(len(train))][None].copy()
    train[:50] = planting.distort(original.repeat(50, 0), "noise 3", rng)
    base = planted(whole, table.arguments.samples, table.rng(), 0, among=among).samples
    draw = Draw(planting.plant(base, original, 0.02, "noise 3", rng).images)
    table.row(
        "CIFAR-10, 2% of an image that occurs 50 times", table.data(train, whole.heldout, None), draw, 0.016, 0.024
    )


def low_diversity(table):
    count = min(5000, table.arguments.samples)
    for name, title in ("cifar10", "CIFAR-10"), ("mnist", "MNIST"):
        data = table.real(name, spare=count)
        for label, arguments in NO_COPIES.items():
            table.row(f"{title}, {label}", data, unseen(data, count, table.rng(), **arguments), 0, 0.002)
        draw = planted(data, count, table.rng(), 0.2, others="blur 1")
        table.row(f"{title}, 20% among blurred", data, draw, 0.18, 0.22)
        if table.arguments.backbone != "pixels":
            break


def mnist(table):
    count = table.arguments.samples
    table.shares("MNIST", table.real("mnist", spare=count), count, [0.02, 0.1], DISTORTIONS[:5])


def flowers(table):
    photographs = table.rng().permutation(read_all(table.arguments.flowers, "train", table.settings))
    data = table.data(list(photographs[300:]), list(photographs[:300]), 300)
    table.row("flowers, unseen", data, unseen(data, 300, table.rng()), 0, 0.002)
    for distortion in "crop 80", "jpeg 40", "smaller 2", "turned 5":
        table.row(f"flowers, 20% {distortion}", data, planted(data, 300, table.rng(), 0.2, distortion), 0.17, 0.22)


SECTIONS = {each.__name__: each for each in (cifar, interval, no_heldout, repeated, low_diversity, mnist, flowers)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=list(SECTIONS))
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder that benchmarks/prepare.py filled")
    parser.add_argument("--diffusion", type=Path, help="10,000 samples of a model trained on CIFAR-10")
    parser.add_argument("--flowers", type=Path, help="900 photographs")
    parser.add_argument("--backbone", default="pixels")
    parser.add_argument("--weights")
    for name, default in {"train": 60_000, "heldout": 10_000, "samples": 10_000, "draws": 40, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rivals", action="store_true", help="add the published rules, which take most of the time")
    parser.add_argument("--out", default="runs/detection.json")
    table = Table(parser.parse_args())
    for section in table.arguments.sections:
        SECTIONS[section](table)
    sys.exit(f"missed: {'; '.join(table.failed)}" if table.failed else 0)


if __name__ == "__main__":
    main()
