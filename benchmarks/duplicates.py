"""How well and how fast are duplicates found, beside imagededup? python benchmarks/duplicates.py --help."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import cases
import numpy as np
import timm
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from timing import Results, machine

import gpucopy
from gpucopy.bench.planting import distort

ALTERATIONS = ["jpeg 50", "smaller 2.5", "cropped", "mirrored"]


def write_set(photos, folder, rng):
    """1,000 photographs and 200 altered duplicates, numbered in order. Returns each file's original."""
    images = [np.array(Image.open(path).convert("RGB")) for path in photos]
    originals = rng.choice(len(images), 200)
    for original, kind in zip(originals, itertools.cycle(ALTERATIONS)):
        if kind == "cropped":
            images.append(cases.cropped(images[original], None, rng, rng.uniform(0.6, 0.9)).image)
        else:
            images += distort([images[original]], kind, rng)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number}.jpg", quality=92)
    return np.concatenate([np.arange(len(photos)), originals])


def pairs_within(clusters):
    return {pair for cluster in clusters for pair in itertools.combinations(sorted(cluster), 2)}


def clusters_of(labels):
    return [np.flatnonzero(labels == label).tolist() for label in np.flatnonzero(np.bincount(labels) > 1)]


def mobilenet():
    """imagededup's default network up to its pooling layer, with timm's weights."""
    from imagededup.utils import CustomModel
    from imagededup.utils.models import MobilenetV3

    network = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True).eval()
    network.forward = lambda images: network.forward_features(images).mean((2, 3))
    return CustomModel("mobilenetv3_small", network, MobilenetV3.transform)


def imagededup_clusters(name, folder):
    """With its default thresholds. It gives links, which are joined into clusters here."""
    from imagededup import methods

    options = {"model_config": mobilenet()} if name == "CNN" else {}
    found = getattr(methods, name)(verbose=False, **options).find_duplicates(image_dir=str(folder))
    links = [(int(Path(one).stem), int(Path(other).stem)) for one, others in found.items() for other in others]
    graph = coo_array((np.ones(len(links)), tuple(zip(*links, strict=True))), shape=(len(found), len(found)))
    return clusters_of(connected_components(graph, directed=False)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "methods", nargs="+", help="backbones; imagededup's PHash, DHash, AHash, WHash or CNN; or cifar"
    )
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds photos-1000/ and CIFAR-10")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="runs/duplicates.json")
    arguments = parser.parse_args()
    results = Results(arguments.out, machine=machine("cpu"))

    with tempfile.TemporaryDirectory() as scratch:
        photos = sorted(arguments.data.glob("photos-1000/*.jpg"))
        truth = pairs_within(clusters_of(write_set(photos, Path(scratch), np.random.default_rng(arguments.seed))))
        for method in arguments.methods:
            start = time.perf_counter()
            if method == "cifar":
                found = gpucopy.find_duplicates(arguments.data / "cifar10-train.npz", backbone="pixels", cache=False)
                seconds = time.perf_counter() - start
                results.add(method, {"seconds": seconds, "clusters": len(found.clusters), "images": len(found.names)})
                continue
            if method[0].isupper():
                clusters = imagededup_clusters(method, scratch)
            else:
                clusters = gpucopy.find_duplicates(scratch, backbone=method, cache=False, progress=False).clusters
            seconds, pairs = time.perf_counter() - start, pairs_within(clusters)
            right = len(pairs & truth)
            row = {"precision": right / len(pairs), "recall": right / len(truth), "seconds": seconds}
            results.add(method, row | {"other_pairs": sorted(pairs - truth)[:10]})


if __name__ == "__main__":
    main()
