"""What verification adds to a run, and what a page of 5,000 copies costs. Its argument is the data folder."""

import shutil
import sys
import tempfile
from pathlib import Path

import cases
import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright
from timing import Results, machine, timed

import gpucopy
from gpucopy.bench.planting import distort

OPTIONS = {"cache": False, "progress": False}


def once(work):
    return timed(work, repeats=0)


def verification(photos, results):
    """Everything after the embedding counts, the audit of the training set and the report included."""
    train, honest = photos[:1500], photos[1500:]
    rng = np.random.default_rng(0)
    photographs = [np.array(Image.open(path).convert("RGB")) for path in [*train[:400], *honest]]
    copies = distort(photographs[:400], "noise 8", rng)
    parts = [cases.background_kept(photographs[row], photographs[400 + row], rng).image for row in range(400)]
    embedder = gpucopy.Embedder()
    gpucopy.evaluate(honest[:20], train=train[:20], backbone=embedder, **OPTIONS)  # compiles the kernels
    train_seconds, embedded = once(lambda: gpucopy.Reference(train=train, backbone=embedder, **OPTIONS).train)

    for name, samples in ("no copies", honest), ("all whole copies", copies), ("all partial copies", parts):
        reference = gpucopy.Reference(train=embedded, backbone=embedder, **OPTIONS)
        sample_seconds, ready = once(lambda: reference.embed(samples))  # noqa: B023
        first, report = once(lambda: reference.evaluate(ready))  # noqa: B023
        later, _ = once(lambda: reference.evaluate(ready))  # noqa: B023
        embedding = train_seconds + sample_seconds
        row = {"embedding": embedding, "the rest": first, "added": first / embedding, "copies": len(report.copies)}
        results.add(name, row | {"later, over the samples' embedding": (sample_seconds + later) / sample_seconds})


def page(photos, results):
    copies = [photos[number % 1000] for number in range(5000)]
    samples = [np.array(Image.open(path).convert("RGB")) for path in copies]
    report = gpucopy.evaluate(samples, train=photos[:1000], backbone="pixels", audit_train=False, **OPTIONS)
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        saving, _ = once(lambda: report.save(scratch))
        path = Path(scratch, "report.html")
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        opening, _ = once(lambda: (tab.goto(path.as_uri()), tab.screenshot()))
        row = {"copies": len(report.copies), "MB": path.stat().st_size / 1e6, "saving": saving, "opening": opening}
    results.add("page", row)


if __name__ == "__main__":
    folder, *sections = sys.argv[1:]
    paths = sorted(Path(folder).glob("photos-1000/*.jpg")) + sorted(Path(folder).glob("flowers-900/*/*.jpg"))
    table = Results("runs/verification-cost.json", machine=machine("cpu"))
    for section in verification, page:
        if section.__name__ in (sections or [section.__name__]):
            section(paths, table)
