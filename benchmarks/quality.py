"""The speed and accuracy of FLD, the coverage of a benchmark's intervals, and the memory that C_T needs.

    python benchmarks/quality.py fld-speed | fld-accuracy | intervals | ct-memory

FLD's peer is the authors' code, which is used if it is installed: pip install git+https://github.com/marcojira/fld
"""

import argparse
import collections
import importlib.util
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
from timing import Results, compare, machine, synthetic_features, timed

from gpucopy.bench.data import Data
from gpucopy.bench.harness import Case, measure_case
from gpucopy.bench.options import Study
from gpucopy.bench.summary import Outcome, summarise
from gpucopy.hardware import pick_device
from gpucopy.settings import Settings
from gpucopy.stats import fld
from gpucopy.stats.ct import CTReference
from gpucopy.stats.quality import feature_likelihood_divergence

sys.path.insert(0, str(Path(__file__).parents[1]))  # first, as some installed packages are also named tests
from tests.plain_fld import plain_fld


def once(work):
    return timed(work, repeats=0)


def feature_sets(options, device):
    """Training, held-out and generated features. The generator is a little too narrow."""
    train, heldout, generated = (
        synthetic_features(count, options.dimensions, device, seed, "shallow")
        for seed, count in enumerate(options.sizes, 1)
    )
    return train, heldout, 0.9 * generated


def fld_speed(options, results, device):
    """gpucopy runs whole. The peer takes minutes, so one epoch of it is timed and scaled to gpucopy's step count."""
    train, heldout, generated = feature_sets(options, device)
    feature_likelihood_divergence(generated[:100], train=train[:100], heldout=heldout[:100])  # imports and compiles
    reference = fld.FLDReference(train, heldout, 0, device)
    fits, fit = [], reference.fit

    def recording_fit(points, centre_rows, train_rows):
        mixture = fit(points, centre_rows, train_rows)
        fits.append((len(train_rows) / len(train), mixture.epochs))
        return mixture

    reference.fit = recording_fit
    seconds, score = once(lambda: reference.score(generated))
    first_fits = list(fits)
    again, _ = once(lambda: reference.score(generated))
    row = {"gpucopy": seconds, "with the baseline kept": again, "epochs": [epochs for _, epochs in first_fits]}
    if importlib.util.find_spec("fld"):
        from fld.MoG import MoG, preprocess_feat

        train, heldout, generated = preprocess_feat(train, heldout, generated)
        start, _ = once(lambda: MoG(generated, num_epochs=0).fit(train))
        mixture = MoG(generated, num_epochs=1)
        epoch = once(lambda: mixture.fit(train))[0] - start
        scoring, _ = once(lambda: mixture.get_dim_adjusted_nlls(heldout))
        # This is FLD alone. The peer's gap would take another fit.
        peer = sum(share * (start + epochs * epoch) + scoring for share, epochs in first_fits)
        row |= compare(seconds, {"authors' code, scaled": peer}, start=start, epoch=epoch, scoring=scoring)
    results.add("FLD", row | score.by_name())


def fld_accuracy(options, results, device):
    train, heldout, narrow = feature_sets(options, device)
    tenth = len(narrow) // 10
    cases = {
        "narrow": narrow,
        "10% noisy copies": torch.cat([train[:tenth] + 0.05 * narrow[:tenth], narrow[tenth:]]),
        "10% exact copies": torch.cat([train[:tenth], narrow[tenth:]]),
    }
    for name in options.cases or cases:
        ours = feature_likelihood_divergence(cases[name], train=train, heldout=heldout)
        plain, plain_gap = plain_fld(cases[name], train, heldout)
        errors = {"fld error": abs(ours.fld / plain - 1), "gap error": abs(ours.gap / plain_gap - 1)}
        results.add(name, ours.by_name() | {"float64 fld": plain, "float64 gap": plain_gap} | errors)


def intervals(options, results, device):
    """Two ready sets are drawn again and again. How often does an interval hold the mean over all the repeats?"""
    train_size, _, count = options.sizes
    train, heldout, _ = (each.numpy() for each in feature_sets(options, "cpu"))
    data = Data(train, heldout, None, None, "pixels", Settings(device=str(device), progress=False))
    study = Study(train="", generators=[], metrics=options.metrics)
    rng = np.random.default_rng(0)

    def fresh(size):
        return synthetic_features(size, options.dimensions, "cpu", int(rng.integers(10, 2**31)), "shallow").numpy()

    def narrow_with_copies(size):
        samples = 0.9 * fresh(size)
        copies = train[rng.integers(0, train_size, size)] + 0.01 * samples
        return np.where(rng.random((size, 1)) < 0.05, copies, samples)

    found = collections.defaultdict(list)
    for _ in range(options.repeats):
        outcomes = []
        for name, samples in ("one draw", narrow_with_copies(count)), ("three draws", fresh(3 * count)):
            outcomes.append(Outcome(name, {}))
            measure_case(Case(name, {}, count, samples=samples), data, study, outcomes[-1])
        means, differences, _ = summarise(outcomes)
        for mean in means:
            found[mean.name, mean.generator].append((mean.mean, mean.interval))
        for each in differences:
            found[each.name, "difference"].append((each.difference, each.interval))

    for (name, case), estimates in sorted(found.items()):
        values = [value for value, _ in estimates]
        truth, spread = statistics.fmean(values), statistics.stdev(values)
        given = [interval for _, interval in estimates if interval]
        covered = sum(low <= truth <= high for low, high in given) / len(estimates)
        width = statistics.fmean(high - low for low, high in given)
        over_ideal = width / (2 * 1.96 * spread) if spread else None
        results.add(f"{name}, {case}", {"mean": truth, "covered": covered, "width over the ideal": over_ideal})


def anonymous_bytes():
    """The process's memory that is not file-backed. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def ct_memory(options, results, device):
    """C_T and the modified C_T on memory-mapped training features."""
    train_size, heldout_size, count = options.sizes
    heldout, generated = (synthetic_features(n, options.dimensions, "cpu", n + 1) for n in (heldout_size, count + 1))
    with tempfile.NamedTemporaryFile() as file:
        for seed, start in enumerate(range(0, train_size, 50_000)):
            part = synthetic_features(min(50_000, train_size - start), options.dimensions, "cpu", 10**6 + seed)
            file.write(part.numpy().data)
        file.flush()
        train = torch.from_numpy(np.memmap(file.name, np.float32, "c", shape=(train_size, options.dimensions)))
        before, readings, done = anonymous_bytes(), [], threading.Event()

        def watch():
            while not done.wait(0.01):
                readings.append(anonymous_bytes())

        threading.Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        reference = CTReference(train, heldout, 3, 64, 0, "auto", device)
        result = reference.test(generated)
        row = {"ct": result.statistic, "z_u": result.z_u, "modified": reference.modified_test(generated).statistic}
        done.set()
    results.add("C_T", row | {"seconds": time.perf_counter() - start, "peak GB added": (max(readings) - before) / 1e9})


# Each benchmark, with its default sizes (training, held-out, generated) and dimensions.
BENCHMARKS = {
    "fld-speed": (fld_speed, [50_000, 10_000, 10_000], 384),
    "fld-accuracy": (fld_accuracy, [20_000, 2000, 2000], 384),
    "intervals": (intervals, [1000, 500, 200], 32),
    "ct-memory": (ct_memory, [5_000_000, 10_000, 10_000], 384),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--sizes", type=int, nargs=3, metavar=("TRAIN", "HELDOUT", "GENERATED"))
    parser.add_argument("--dimensions", type=int)
    parser.add_argument("--cases", nargs="+", help="for fld-accuracy; by default all")
    parser.add_argument("--repeats", type=int, default=200, help="for intervals")
    default_metrics = Study(train="", generators=[]).metrics
    parser.add_argument("--metrics", nargs="+", default=[*default_metrics, "kernel_distance", "fld"])
    parser.add_argument("--device")
    parser.add_argument("--out", default="results")
    options = parser.parse_args()
    run, sizes, dimensions = BENCHMARKS[options.benchmark]
    options.sizes, options.dimensions = options.sizes or sizes, options.dimensions or dimensions
    device = pick_device(options.device)
    header = {"machine": machine(device.type), "sizes": options.sizes, "dimensions": options.dimensions}
    run(options, Results(Path(options.out, f"{options.benchmark}.json"), **header), device)


if __name__ == "__main__":
    main()
