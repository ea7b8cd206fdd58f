"""Does the default copy rate find planted copies, and nothing else? python benchmarks/detection.py --help.

The generators and the published rules are those of `gpucopy benchmark --config planted`.
"""

import argparse
import functools
import itertools
import sys
from pathlib import Path

import numpy as np
from remembering import Remembering, make_embedder
from timing import Results, machine

import gpucopy
from gpucopy.bench import planting
from gpucopy.bench.data import Data, as_source, read_all
from gpucopy.bench.generators import Draw, planted, unseen
from gpucopy.bench.metrics import METRICS, Trial

DISTORTIONS = ["exact", "noise 4", "noise 12", "jpeg 75", "blur 0.7", "grey", "brighter", "mirrored", "shifted 2"]
RIVALS = ["nearest_ratio", "auth_pct", "ct", "data_copy_detect"]
# Stretched versions of CIFAR-10's training image 26782, which the audit's search can miss (model-labelled).
KNOWN_DUPLICATES = {"cifar10": [48206, 48981], "mnist": []}
NO_COPIES = {
    "unseen": {},
    "typical fifth": {"kind": "typical"},
    "one class": {"kind": "one class"},
    "blurred": {"distortion": "blur 1"},
    "blended": {"kind": "blended"},
    "ten repeated": {"kind": "ten repeated", "distortion": "noise 4"},
}


class Table:
    def __init__(self, arguments):
        self.arguments, self.failed = arguments, []
        self.settings = gpucopy.Settings(progress=False, audit_train=False, cache=False)
        self.embedder = make_embedder(arguments.backbone, arguments.data, weights=arguments.weights)
        sizes = {name: getattr(arguments, name) for name in ("backbone", "train", "heldout", "samples", "seed")}
        self.results = Results(arguments.out, machine=machine(self.embedder.device.type), run=sizes)

    def data(self, train, heldout, train_size):
        return Data(train, heldout, train_size, self.arguments.heldout, self.embedder, self.settings)

    @functools.cache  # noqa: B019 (there is one table)
    def real(self, name, spare=0, with_heldout=True):
        """`spare` training images are kept back as unseen ones."""
        train, test = (np.load(self.arguments.data / f"{name}-{split}.npz") for split in ("train", "test"))
        size = min(self.arguments.train, len(train["arr_1"]) - spare)
        data = self.data(train["arr_0"][:size], test["arr_0"] if with_heldout else None, None)
        if spare:
            images, labels = (train[key][size : size + spare] for key in ("arr_0", "arr_1"))
            is_new = self.are_new(images, data.train) & ~np.isin(size + np.arange(spare), KNOWN_DUPLICATES[name])
            data.unseen, data.unseen_labels = read_all(images[is_new], "train", self.settings), labels[is_new]
        return data

    def are_new(self, images, train):
        """Unseen real images stand in for an honest generator once their duplicates of training images are gone."""
        options = vars(self.settings) | {"backbone": self.embedder}
        leaks = gpucopy.Reference(train=as_source(train), heldout=as_source(images), **options).find_leaks()
        return ~np.isin(np.arange(len(images)), [leak.index for leak in leaks])

    @functools.cached_property
    def diffusion(self):
        """The diffusion samples, but for the few that are copies already."""
        data = self.real("cifar10")
        samples = read_all(self.arguments.diffusion, "generated", self.settings)[: self.arguments.samples + 20]
        flagged = [copy.index for copy in data.reference.find_copies(samples).copies]
        self.record("CIFAR-10, untouched samples", {"flagged": len(flagged), "passed": len(flagged) <= 10})
        return np.delete(samples, flagged, axis=0)[: self.arguments.samples]

    def rng(self, draw=0):
        return np.random.default_rng([self.arguments.seed, draw])

    def row(self, name, data, draw, low, high, right=0.0):
        trial = Trial(data, draw, data.reference.embed(as_source(draw.samples)), self.arguments.seed)
        report = data.reference.evaluate(trial.samples)
        row = {"copy_rate": report.copy_rate, "verdict": report.verdict}
        row["likely"] = sum(copy.kind == "likely" for copy in report.copies)
        if report.copies and draw.sources is not None:
            row["flags_right"] = float(np.mean([draw.sources[copy.index] == copy.source for copy in report.copies]))
        row["passed"] = low <= row["copy_rate"] <= high and row.get("flags_right", 1) >= right
        row["passed"] &= (report.verdict == "copying") == (low > 0)
        if self.arguments.rivals and data.reference.heldout:
            row |= {rival: METRICS[rival](trial)[rival] for rival in RIVALS}
        self.record(name, row)
        return report

    def record(self, name, row):
        self.results.add(name, row)
        self.failed += [] if row["passed"] else [name]

    def shares(self, name, data, honest, shares, distortions):
        for distortion, share in itertools.product(distortions, shares):
            draw, slack = plant(honest, data, share, distortion, self.rng()), share / 10 + 0.002
            self.row(f"{name}, {share:.0%} {distortion}", data, draw, share - slack, share + slack, right=0.9)


def plant(honest, data, share, distortion, rng, sources=None):
    return Draw(*planting.plant(honest, data.train, share, distortion, rng, sources))


def cifar(table):
    data, smallest = table.real("cifar10"), 0.01 if table.arguments.backbone == "pixels" else 0.02
    table.shares("CIFAR-10", data, table.diffusion, [smallest, 0.05, 0.4], DISTORTIONS)
    for distortion in "exact", "noise 4":
        ten = table.rng().choice(len(data.train), 10, replace=False).tolist()
        draw = plant(table.diffusion, data, 0.05, distortion, table.rng(), ten)
        report = table.row(f"CIFAR-10, 5% of ten images, {distortion}", data, draw, 0.045, 0.055)
        named = {image.source for image in report.most_copied[:10]} == set(ten)
        table.record(f"CIFAR-10, the ten are named, {distortion}", {"passed": named})


def interval(table):
    data, covered = table.real("cifar10"), []
    for number in range(table.arguments.draws):
        rng, count = table.rng(number), table.arguments.samples // 5
        # The generator's rate is 5%; the number of copies in a draw varies.
        draw = plant(rng.permutation(table.diffusion)[:count], data, rng.binomial(count, 0.05) / count, "noise 12", rng)
        low, high = data.reference.find_copies(draw.samples).interval
        covered.append(low <= 0.05 <= high)
    passed = bool(np.mean(covered) >= 0.9)
    table.record("CIFAR-10, interval", {"covered": sum(covered), "of": len(covered), "passed": passed})


def no_heldout(table):
    data = table.real("cifar10", with_heldout=False)
    for distortion in "exact", "noise 4", "noise 12":
        draw = plant(table.diffusion, data, 0.05, distortion, table.rng())
        table.row(f"CIFAR-10, no held-out set, 5% {distortion}", data, draw, 0.045, 0.055)


def repeated(table):
    whole, rng = table.real("cifar10"), table.rng()
    train = whole.train.copy()
    original = train[rng.integers(len(train))][None].copy()
    train[:50] = planting.distort(original.repeat(50, 0), "noise 3", rng)
    draw = Draw(planting.plant(table.diffusion, original, 0.02, "noise 3", rng).images)
    data = table.data(train, whole.heldout, None)
    table.row("CIFAR-10, 2% of an image that occurs 50 times", data, draw, 0.016, 0.024)


def low_diversity(table):
    count = min(5000, table.arguments.samples)
    for name, title in ("cifar10", "CIFAR-10"), ("mnist", "MNIST"):
        data = table.real(name, spare=count)
        count = len(data.unseen)
        for label, arguments in NO_COPIES.items():
            table.row(f"{title}, {label}", data, unseen(data, count, table.rng(), **arguments), 0, 0.002)
        draw = planted(data, count, table.rng(), 0.2, others="blur 1")
        table.row(f"{title}, 20% among blurred", data, draw, 0.18, 0.22)
        if table.arguments.backbone != "pixels":
            break


def mnist(table):
    data = table.real("mnist", spare=table.arguments.samples)
    table.shares("MNIST", data, data.unseen, [0.02, 0.1], DISTORTIONS[:5])


def flowers(table):
    photographs = table.rng().permutation(read_all(table.arguments.flowers, "train", table.settings))
    data = table.data(list(photographs[300:]), list(photographs[:300]), 300)
    count = len(data.unseen)
    table.row("flowers, unseen", data, unseen(data, count, table.rng()), 0, 0.002)
    for distortion in "crop 80", "jpeg 40", "smaller 2", "turned 5":
        table.row(f"flowers, 20% {distortion}", data, planted(data, count, table.rng(), 0.2, distortion), 0.17, 0.22)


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
    if isinstance(table.embedder, Remembering):
        table.embedder.save()
    sys.exit(f"missed: {'; '.join(table.failed)}" if table.failed else 0)


if __name__ == "__main__":
    main()
