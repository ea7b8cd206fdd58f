"""Is each sample judged rightly, on real images? python benchmarks/verification.py --help.

docs/benchmarks.md says what the data folder must hold. Each row states its own pass mark.
"""

import argparse
import collections
import csv
import functools
import sys
from pathlib import Path

import cases
import numpy as np
import torch
from PIL import Image
from remembering import Remembering, make_embedder
from timing import Results, machine

import gpucopy
from gpucopy.bench.planting import distort
from gpucopy.stats.calibration import FALSE_DISCOVERIES

OPTIONS = {"progress": False, "cache": False, "audit_train": False}
HONEST = -1  # in place of a source
# Two of three shoes before one wall, and one of two prints of a car. These do copy others (model-labelled).
SHARED_PICTURES = {"510e5062fef4a993", "b3c384a2d1a391c0", "cd40b0e46c9da574"}


class Bench:
    def __init__(self, arguments):
        self.folder, self.failed = arguments.data, []
        self.results = Results(arguments.out, machine=machine("cuda" if torch.cuda.is_available() else "cpu"))

    def start(self, seed):
        self.seed, self.rng = seed, np.random.default_rng(seed)

    @functools.cached_property
    def dinov2(self):
        return make_embedder("dinov2-small", self.folder)

    def paths(self, pattern):
        return sorted(self.folder.glob(pattern))

    def read(self, pattern):
        return [np.array(Image.open(path).convert("RGB")) for path in self.paths(pattern)]

    def array(self, name, key="arr_0"):
        return np.load(self.folder / f"{name}.npz")[key]

    def shuffled(self, images):
        return [images[number] for number in self.rng.permutation(len(images))]

    def reference(self, train, heldout=None, small=False):
        backbone = "pixels" if small else self.dinov2
        return gpucopy.Reference(train=train, heldout=heldout, backbone=backbone, seed=self.seed, **OPTIONS)

    def record(self, name, passed, **figures):
        self.results.add(f"{name}, seed {self.seed}", figures | {"passed": bool(passed)})
        self.failed += [] if passed else [f"{name}, seed {self.seed}"]

    def row(self, name, reference, samples, sources, found=0.98):
        """`found` is the share of the copies that must be found with their source. No honest sample may be verified."""
        tally = count(reference.find_copies(samples).copies, sources)
        allowed = FALSE_DISCOVERIES * tally["likely"] + 2 * tally["likely"] ** 0.5 * FALSE_DISCOVERIES**0.5
        is_clean = tally["honest_verified"] == 0 and tally["honest_likely"] <= allowed
        self.record(name, is_clean and tally["found"] >= found * tally["copies"], **tally)


def count(copies, sources):
    """`sources` holds each sample's source, a set of acceptable ones, or HONEST."""
    tally = dict.fromkeys(["found", "likely", "honest_verified", "honest_likely"], 0)
    for copy in copies:
        source = sources[copy.index]
        tally["likely"] += copy.kind == "likely"
        if source == HONEST:
            tally["honest_likely" if copy.kind == "likely" else "honest_verified"] += 1
        else:
            tally["found"] += copy.source in (source if isinstance(source, set) else {source})
    return {"copies": sum(source != HONEST for source in sources)} | tally


def mixed(copies, sources, honest):
    return [*copies, *honest], [*sources, *[HONEST] * len(honest)]


def without_duplicates(images, train):
    """Unseen real images stand in for an honest generator once their duplicates of training images are gone."""
    leaks = gpucopy.Reference(train=train, heldout=images, backbone="pixels", **OPTIONS).find_leaks()
    return np.delete(images, [leak.index for leak in leaks], axis=0)


@functools.cache
def full_cifar(bench):
    """The reference, and the diffusion samples without the few dozen that redraw one often-repeated car."""
    reference = bench.reference(bench.array("cifar10-train"), bench.array("cifar10-test"), small=True)
    samples = bench.array("edm-cifar10-10k")
    flagged = reference.find_copies(samples).copies
    bench.record("10,000 diffusion samples", len(flagged) <= 10, flagged=[(each.index, each.kind) for each in flagged])
    return reference, without_duplicates(samples, bench.array("cifar10-train"))


def few_copies(bench):
    (reference, honest), train = full_cifar(bench), bench.array("cifar10-train")
    for number, distortion in [
        (5, "exact"),
        *((number, kind) for number in (1, 2, 3) for kind in ("exact", "noise 8")),
    ]:
        sources = bench.rng.choice(len(train), number, replace=False).tolist()
        others = bench.rng.permutation(honest)[: 5000 - number]
        samples, truth = mixed(distort(train[sources], distortion, bench.rng), sources, others)
        identical = [set(np.flatnonzero((train == train[row]).all((1, 2, 3)))) for row in sources]
        bench.row(f"{number} {distortion} among 5,000", reference, np.stack(samples), identical + truth[number:])


def awkward_sizes(bench):
    cifar, test, diffusion = (
        bench.rng.permutation(bench.array("cifar10-train")),
        bench.array("cifar10-test"),
        full_cifar(bench)[1],
    )
    train = cifar[:20_000]
    unseen = without_duplicates(np.concatenate([cifar[20_000:], test[200:]]), train)
    samples, sources = mixed(train[:900], range(900), [*unseen, *diffusion][:49_100])
    bench.row("20,000 / 200 / 50,000", bench.reference(train, test[:200], small=True), np.stack(samples), sources)

    leaky = bench.reference(cifar[:5000], np.concatenate([cifar[:10], unseen[:90]]), small=True)
    samples, sources = mixed(cifar[:450], range(450), diffusion[:50])
    bench.row("ten held-out images leak", leaky, np.stack(samples), sources)

    samples, sources = mixed([cifar[0]] * 1500, [0] * 1500, diffusion[:3500])
    bench.row("1,500 of one image", bench.reference(cifar[:100], test[:25], small=True), np.stack(samples), sources)

    black = np.zeros_like(cifar[:1])
    reference = bench.reference(np.concatenate([cifar[:2000], black]), test[:500], small=True)
    samples = np.concatenate([black.repeat(300, 0), diffusion[:700]])
    bench.row("30% black samples", reference, samples, [HONEST] * 1000)


def digits(bench):
    train, labels, test = bench.array("mnist-train"), bench.array("mnist-train", "arr_1"), bench.array("mnist-test")
    flagged = bench.reference(train, small=True).find_copies(test).copies
    bench.record("MNIST's test set", len(flagged) <= 10, flagged=[(each.index, each.kind) for each in flagged])

    classes = bench.rng.permutation(10)
    ours, others = (bench.rng.permutation(train[np.isin(labels, half)]) for half in np.split(classes, 2))
    reference = bench.reference(ours[:5000], others[:2000], small=True)
    bench.row("MNIST, held-out of other classes", reference, ours[5000:7000], [HONEST] * 2000)


def flow(bench):
    cifar, test = bench.array("cifar10-train"), bench.rng.permutation(bench.array("cifar10-test"))
    steps = np.load(bench.folder / "flow-cifar150.npz")
    others = bench.rng.permutation(cifar[150:])[:150]
    for label, heldout in ("nothing held out", None), ("1,000 held out", test[:1000]):
        references = [bench.reference(train, heldout, small=True) for train in (cifar[:150], others)]
        rates, wrong = ([each.find_copies(steps[step]).rate for step in steps] for each in references)
        rises = rates[0] <= 0.01 and all(np.array(rates[1:]) >= [0.2, 0.75, 0.95])
        bench.record(f"flow model, {label}", rises and not any(wrong), rates=np.round(rates, 3).tolist(), others=wrong)


def audit(bench):
    with (bench.folder / "cifair-10.csv").open() as file:
        labelled = {int(row["TestID"]) for row in csv.DictReader(file) if row["Judgment"] == "1"}
    leaks = {leak.index for leak in full_cifar(bench)[0].find_leaks()}
    found = len(leaks & labelled)
    bench.record("ciFAIR", found >= 0.9 * len(labelled) and len(leaks) <= 600, found=found, flagged=len(leaks))


def noisy_copies(bench, images):
    """In turn whole, and cropped to 80%."""
    framed = [cases.cropped(image, None, bench.rng, 0.8).image if n % 2 else image for n, image in enumerate(images)]
    return distort(framed, "noise 8", bench.rng)


def subjects(bench):
    by_subject = [
        bench.shuffled(bench.read(f"subjects/photos/{each.name}/*")) for each in bench.paths("subjects/photos/*/")
    ]
    by_subject = bench.shuffled(by_subject)
    for name, size in ("three photographs", 1), ("twelve photographs", 4):
        total = collections.Counter()
        for start in range(0, len(by_subject), size):
            chosen = by_subject[start : start + size]
            train = [image for images in chosen for image in images[:3]]
            others = [image for images in chosen for image in images[3:]]
            samples, sources = mixed(noisy_copies(bench, train), range(len(train)), others)
            total.update(count(bench.reference(train).find_copies(samples).copies, sources))
        flagged = total["honest_verified"] + total["honest_likely"]
        bench.record(name, total["found"] >= 0.98 * total["copies"] and flagged <= 5, **total)

    kinds = []
    for run in bench.paths("subjects/fine-tunes/*/train"):
        samples = bench.read(f"subjects/fine-tunes/{run.parent.name}/samples/*")
        kinds += [copy.kind for copy in bench.reference(run).find_copies(samples).copies]
    bench.record("two real fine-tunes", "whole" not in kinds and len(kinds) <= 2, flagged=kinds)


def parts(bench):
    photos, flowers = bench.read("photos-1000/*.jpg"), bench.read("flowers-900/*/*.jpg")
    reference = bench.reference(photos)
    backdrops = flowers + bench.read("subjects/photos/*/*") * 5
    goals = {cases.cropped: 0.9, cases.rotated: 0.95, cases.background_kept: 0.95, cases.pasted: 0.65}
    for make, goal in goals.items():
        sources = bench.rng.choice(len(photos), 100, replace=False)
        made = [
            make(photos[row], other, bench.rng) for row, other in zip(sources, bench.shuffled(backdrops), strict=False)
        ]
        report = reference.evaluate([cases.degrade(each.image, bench.rng) for each in made])
        right = [copy for copy in report.copies if copy.source == sources[copy.index]]
        iou = float(np.median([cases.intersection_over_union(copy.mask, made[copy.index].region) for copy in right]))
        figures = {"found": len(right), "wrong_source": len(report.copies) - len(right), "median_iou": iou}
        bench.record(make.__name__, len(right) >= 100 * goal and iou >= 0.5, **figures)


def named_photos(bench):
    return zip(bench.paths("photos-1000/*.jpg"), bench.read("photos-1000/*.jpg"), strict=True)


def published(bench):
    with (bench.folder / "real-copies/pairs.csv").open() as file:
        pairs = list(csv.DictReader(file))
    names = sorted({pair["source"] for pair in pairs})
    photos = bench.shuffled([image for path, image in named_photos(bench) if path.stem not in SHARED_PICTURES])
    train = [image for name in names for image in bench.read(f"real-copies/{name}")] + photos[:700]
    samples = [image for pair in pairs for image in bench.read(f"real-copies/{pair['generated']}")] + photos[850:]
    tally, unrelated = collections.Counter(), []
    for copy in bench.reference(train, photos[700:850]).find_copies(samples).copies:
        if copy.index >= len(pairs):
            unrelated.append((copy.kind, round(copy.area, 2)))
        elif pairs[copy.index]["label"] == "not a copy" or names[copy.source] == pairs[copy.index]["source"]:
            tally[pairs[copy.index]["label"]] += 1
            tally["partial verified"] += pairs[copy.index]["label"] == "partial" and copy.kind != "likely"
    passed = tally["verbatim"] == 9 and tally["partial"] >= 9 and tally["partial verified"] >= 7
    bench.record("published copies", passed and tally["not a copy"] <= 1 and not unrelated, **tally, others=unrelated)


def small_sets(bench):
    photos, flowers = bench.shuffled(bench.read("photos-1000/*.jpg")), bench.shuffled(bench.read("flowers-900/*/*.jpg"))
    train = photos[:150]
    reference = bench.reference(train + distort(train, "jpeg 75", bench.rng))
    sources = [{row, row + 150} for row in range(60)]
    bench.row("150 photographs stored twice", reference, distort(train[:60], "noise 8", bench.rng), sources)

    samples, sources = mixed(distort(train[:10] * 3, "noise 8", bench.rng), [*range(10)] * 3, flowers[:10])
    bench.row("12 photographs", bench.reference(train[:12]), samples, sources)

    makers = [cases.background_kept] * 16 + [cases.pasted] * 16
    made = [make(train[row], flowers[row], bench.rng).image for row, make in enumerate(makers)]
    samples, sources = mixed([cases.degrade(image, bench.rng) for image in made], range(32), flowers[32:100])
    bench.row("16 backgrounds and 16 pasted parts", bench.reference(train), samples, sources, found=0.8)


def look_alikes(bench):
    patients = bench.shuffled([bench.read(f"xrays-243/{each.name}/*") for each in bench.paths("xrays-243/*/")])
    thirds = [[image for images in patients[start::3] for image in images] for start in range(3)]
    watermarked = [cases.watermarked(image) for image in bench.shuffled(bench.read("photos-1000/*.jpg")[:300])]
    pages = [cases.form_page(bench.rng) for _ in range(150)]
    sets = {
        "X-rays, held-out as JPEG 50": (thirds[0], distort(thirds[1], "jpeg 50", bench.rng), thirds[2]),
        "one watermark": (watermarked[:150], watermarked[150:200], watermarked[200:]),
        "one form": (pages[:70], pages[70:100], pages[100:]),
    }
    for name, (train, heldout, honest) in sets.items():
        copies = distort(train[:10], "noise 8, jpeg 60, blur 0.8, exact", bench.rng)
        samples, sources = mixed(copies, range(10), honest)
        tally = count(bench.reference(train, heldout).find_copies(samples).copies, sources)
        bench.record(name, tally["found"] == 10 and not tally["honest_verified"] + tally["honest_likely"], **tally)


def false_alarms(bench, draws=334):
    """Sets of many sizes from one pool, half of them with a held-out set from elsewhere. Three seeds make 1,002."""

    def distinct(images, backbone):
        kept = gpucopy.find_duplicates(images, backbone=backbone, **OPTIONS).kept
        return [images[position] for position in kept]

    def features(pattern):
        return gpucopy.embed(distinct(bench.read(pattern), bench.dinov2), bench.dinov2, **OPTIONS).cpu().numpy()

    photos, flowers = features("photos-1000/*.jpg"), features("flowers-900/*/*.jpg")
    cifar, mnist = (np.stack(distinct(bench.array(name)[:4000], "pixels")) for name in ("cifar10-test", "mnist-test"))
    blurred = [np.stack(distort(images[:300], "blur 1", bench.rng)) for images in (cifar, mnist)]
    pools = [(photos, flowers), (flowers, photos), (cifar[300:], blurred[0]), (mnist[300:], blurred[1])]

    alarms = []
    for draw in range(draws):
        pool, elsewhere = pools[draw % 4]
        sizes = bench.rng.choice([12, 30, 100, 300], size=2)
        held = int(bench.rng.choice([25, 100, 250]))
        order = bench.rng.permutation(len(pool))[: sizes.sum() + held]
        train, samples, heldout = np.split(pool[order], sizes.cumsum())
        heldout = bench.rng.permutation(elsewhere)[:held] if draw // 4 % 2 else heldout
        if copies := bench.reference(train, heldout, small=True).find_copies(samples).copies:
            alarms.append((draw, len(copies), copies[0].kind))
    bench.record(f"{draws} draws without copies", len(alarms) <= 1, alarms=alarms)


SECTIONS = {
    each.__name__: each
    for each in (
        few_copies,
        awkward_sizes,
        digits,
        flow,
        audit,
        subjects,
        parts,
        published,
        small_sets,
        look_alikes,
        false_alarms,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"by default all of {', '.join(SECTIONS)}")
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", default="runs/verification.json")
    arguments = parser.parse_args()
    bench = Bench(arguments)
    for section in arguments.sections or SECTIONS:
        for seed in arguments.seeds:
            bench.start(seed)
            SECTIONS[section](bench)
    if isinstance(vars(bench).get("dinov2"), Remembering):
        bench.dinov2.save()
    sys.exit(f"missed: {'; '.join(bench.failed)}" if bench.failed else 0)


if __name__ == "__main__":
    main()
