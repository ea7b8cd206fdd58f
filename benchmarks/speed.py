"""gpucopy beside its peers, in one run: python benchmarks/speed.py --help."""

import argparse
import contextlib
import functools
import importlib.util
import io
import itertools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from scipy.stats import mannwhitneyu
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from timing import Results, compare, machine, random_dinov2, random_inception, synthetic_features, timed
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import gpucopy
from gpucopy.backbones.dinov2 import MEAN, STD
from gpucopy.embedding.embedded import Embedded
from gpucopy.hardware import exact_math, usable_cores
from gpucopy.resize import resize
from gpucopy.stats.ct import CTReference


def installed(module):
    return importlib.util.find_spec(module) is not None


class Inputs:
    """Real images and features where `--data` has them, synthetic ones elsewhere. Rows say which."""

    def __init__(self, arguments, scratch):
        self.device, self.data, self.scratch = arguments.device, arguments.data, Path(scratch)
        self.weights = random_dinov2(scratch) if arguments.weights == "random" else arguments.weights

    @functools.cached_property
    def images(self):
        """60,000 of 32 × 32 pixels."""
        if self.data:
            return np.concatenate([np.load(self.data / f"cifar10-{split}.npz")["arr_0"] for split in ("train", "test")])
        return np.random.default_rng(0).integers(0, 256, (60_000, 32, 32, 3), dtype=np.uint8)

    @functools.cached_property
    def patch_tokens(self):
        """256 an image: 60,000 class tokens would take a CPU over an hour."""
        local = {"file": self.weights} if self.weights else None
        network = timm.create_model("vit_small_patch14_dinov2", True, pretrained_cfg_overlay=local, img_size=224).eval()
        images = resize(torch.from_numpy(self.images[:235]).permute(0, 3, 1, 2), 224, 224) / 255
        with torch.no_grad():
            batches = transforms.Normalize(MEAN, STD)(images).split(8)
            return torch.cat([network.forward_features(batch)[:, 1:].flatten(0, 1) for batch in batches])

    def features(self, dimensions, *counts):
        kind, total = "synthetic", sum(counts)
        if self.data and dimensions == 384 and total <= 60_000:
            kind, rows = "CIFAR-10 DINOv2 patch tokens", self.patch_tokens
        elif self.data and dimensions == 1024 and total <= 70_000:
            grey = torch.from_numpy(self.images).float().mean(3) / 255
            kind, rows = "CIFAR-10 grey pixels", torch.cat([grey, grey[-10_000:].flip(2)]).flatten(1)
        else:
            rows = synthetic_features(total, dimensions, self.device, seed=1)
        return kind, [part.to(self.device) for part in rows[:total].split(counts)]

    def folder(self, count, side=32):
        folder = self.scratch / f"{count}-{side}" / "class"
        if not folder.exists():
            folder.mkdir(parents=True)
            for number, image in enumerate(self.images[: min(count, 2048)]):
                Image.fromarray(image).resize((side, side)).save(
                    folder / f"{number:06}.{'png' if side == 32 else 'jpg'}"
                )
            for number, file in zip(range(2048, count), itertools.cycle(sorted(folder.iterdir()))):
                shutil.copy(file, file.with_stem(f"{number:06}"))
        return folder.parent


def cdist_topk(queries, database, k):
    blocks = queries.split(max(1, 2 ** (31 if queries.is_cuda else 26) // len(database) - 1))
    return torch.cat([torch.cdist(block, database).topk(k, largest=False).indices for block in blocks])


def products(pieces):
    for queries, rows in pieces:
        queries @ rows.T


def knn_peers(queries, database, k):
    peers = {"cdist + topk": lambda: cdist_topk(queries, database, k)}
    if queries.is_cuda and installed("flashlib"):
        import flashlib

        peers["flashlib"] = lambda: flashlib.flash_knn(queries, database, k)[1]
    if not queries.is_cuda:
        peers["scikit-learn"] = lambda: NearestNeighbors(n_neighbors=k).fit(database).kneighbors(queries)[1]
    if installed("faiss"):
        import faiss

        arrays = queries.cpu().numpy(), database.cpu().numpy()
        if not queries.is_cuda:
            peers["faiss"] = lambda: faiss.knn(*arrays, k)[1]
        elif faiss.get_num_gpus():
            peers["faiss"] = functools.partial(
                lambda gpu: faiss.knn_gpu(gpu, *arrays, k)[1], faiss.StandardGpuResources()
            )
    return peers


def time_knn(inputs, results, sizes):
    for count, width, dimensions, k in sizes:
        kind, (database, queries) = inputs.features(dimensions, width, count)
        repeats = 5 if count * width > 10**7 else 51
        ours, found = timed(functools.partial(gpucopy.knn, queries, database, k), repeats)
        times, agreement = {}, {}
        for name, peer in knn_peers(queries, database, k).items():
            times[name], indices = timed(peer, repeats)
            agreement[f"same as {name}"] = (
                (torch.as_tensor(indices).cpu() == found.indices.cpu()).double().mean().item()
            )
        # The floor of any float32 search: its product alone, in pieces that suit the caches.
        blocks, slabs = queries.split(1024), database.split(2**20 if queries.is_cuda else 6144)
        pieces = itertools.product(blocks, slabs)
        with exact_math():
            agreement["bare float32 product"] = timed(functools.partial(products, list(pieces)), budget=3)[0]
        row = compare(ours, times, data=kind, teraflops=2e-12 * count * width * dimensions / ours, **agreement)
        results.add(f"knn {count} x {width} x {dimensions}, k={k}", row)


def knn(inputs, results):
    sizes = [(10_000, 50_000, dimensions, k) for dimensions in (384, 1024) for k in (1, 10)]
    time_knn(inputs, results, sizes + ([(50_000, 1_280_000, 1024, 10)] if inputs.device == "cuda" else []))


def knn_sizes(inputs, results):
    sizes = [(100, 1000, 64, 5), (1000, 5000, 128, 5), (10, 100_000, 384, 10), (20_000, 20_000, 2, 5)]
    time_knn(inputs, results, [*sizes, (5000, 20_000, 16, 5), (2000, 20_000, 2048, 3), (2000, 50_000, 256, 100)])


def knn_shapes(inputs, results, draws=300, seed=0):
    """Sizes drawn log-uniformly, by the fastest peer's time."""
    rng, bands = np.random.default_rng(seed), {"under 1 ms": [], "1 to 10 ms": [], "over 10 ms": []}
    while sum(map(len, bands.values())) < draws:
        count, width, dimensions, k = map(int, np.exp(rng.uniform(0, np.log([10_000, 200_000, 3072, 100]))))
        if k > width or (count + 16) * width * (dimensions + 64) > 2e10:
            continue
        database, queries = synthetic_features(width + count, dimensions, inputs.device, 1).split([width, count])
        gpucopy.knn(queries, database, k)  # which may compile a kernel
        ours = timed(functools.partial(gpucopy.knn, queries, database, k), 15, 0.3)[0]
        peer = min(timed(peer, 15, 0.3)[0] for peer in knn_peers(queries, database, k).values())
        band = list(bands.values())[int(np.searchsorted([1e-3, 1e-2], peer))]
        band.append((peer / ours, ours - peer, f"{count} x {width} x {dimensions}, k={k}"))
    for name, band in bands.items():
        ratios, delays, _ = zip(*band, strict=True)
        row = {"draws": len(band), "slower": sum(ratio < 1 for ratio in ratios), "median": float(np.median(ratios))}
        results.add(f"knn, peer {name}", row | {"worst": min(ratios), "at": min(band)[2], "most lost": max(delays)})


def plain_ct(generated, train, heldout):
    pca = PCA(64).fit(train)
    generated, train, heldout = map(pca.transform, (generated, train, heldout))
    cells, total = KMeans(3, n_init=10, random_state=0).fit(train), 0
    for cell in range(3):
        search = NearestNeighbors(n_neighbors=1).fit(train[cells.labels_ == cell])
        q, p = (search.kneighbors(points[cells.predict(points) == cell])[0][:, 0] for points in (generated, heldout))
        z = (mannwhitneyu(q, p).statistic - len(q) * len(p) / 2) / np.sqrt(len(q) * len(p) * (len(q) + len(p) + 1) / 12)
        total += z * len(p) / len(heldout)
    return float(total)


def statistics(inputs, results):
    from torch_fidelity import metric_fid, metric_kid, metric_prc

    kind, (train, heldout, generated) = inputs.features(1024, 50_000, 10_000, 10_000)
    host = [part.cpu() for part in (generated, train, heldout)]
    peer, theirs = timed(lambda: plain_ct(*(part.numpy() for part in host)))
    ours, result = timed(lambda: gpucopy.ct_test(generated, train=train, heldout=heldout))
    results.add("C_T", compare(ours, {"scikit-learn": peer}, data=kind, value=result.statistic, theirs=theirs))
    reference = CTReference(train, heldout, 3, 64, 0, "auto", train.device)
    results.add("C_T, real side prepared", compare(timed(lambda: reference.test(generated))[0], {"scikit-learn": peer}))

    def fidelity_fid():
        moments = (metric_fid.fid_features_to_statistics(part) for part in host[:2])
        return metric_fid.fid_statistics_to_metric(*moments, verbose=False)

    contests = {
        "Fréchet distance": (lambda: gpucopy.frechet_distance(generated, real=train), fidelity_fid),
        "precision and recall": (
            lambda: gpucopy.precision_recall(generated, real=heldout),
            lambda: metric_prc.prc_features_to_metric(generated, heldout, verbose=False),
        ),
        "KID": (
            lambda: gpucopy.kernel_distance(generated, real=heldout),
            lambda: metric_kid.kid_features_to_metric(host[0], host[2], verbose=False),
        ),
    }
    for name, (our_way, their_way) in contests.items():
        seconds, peer_seconds = timed(our_way)[0], timed(their_way)[0]
        results.add(name, compare(seconds, {"torch-fidelity": peer_seconds}))
        if name != "KID":
            ours, peer = ours + seconds, peer + peer_seconds
    results.add("C_T, Fréchet distance, precision and recall", compare(ours, {"peers": peer}))
    noise = torch.randn(2, 10_000, 1024, generator=torch.Generator().manual_seed(0)).to(inputs.device)
    ours = timed(lambda: gpucopy.precision_recall(noise[0], real=noise[1]))[0]
    peer = timed(lambda: metric_prc.prc_features_to_metric(*noise, verbose=False))[0]
    results.add("precision and recall of white noise", compare(ours, {"torch-fidelity": peer}))
    if installed("prdc"):
        import prdc

        with contextlib.redirect_stdout(io.StringIO()):
            peer = timed(lambda: prdc.compute_prdc(host[2].numpy(), host[0].numpy(), 3))[0]
        results.add(
            "density and coverage too", compare(results.rows["precision and recall"]["gpucopy"], {"prdc": peer})
        )


def time_embedding(inputs, results, name, embedder, network, steps, sides=(32,), on_cpu=96):
    """The peer gets its better batch size, and on a GPU all the loader's workers."""
    on_gpu = inputs.device == "cuda"
    count = 16_384 if on_gpu else on_cpu

    @exact_math()
    def eager(batches):
        return [network(batch.to(inputs.device, non_blocking=True)) for batch, *_ in batches]

    batch = torch.stack(
        [transforms.Compose(steps)(Image.fromarray(image)) for image in inputs.images[: 256 if on_gpu else 8]]
    )
    eager([[batch := batch.to(inputs.device)]])
    peer = timed(lambda: eager([[batch]] * (count // len(batch))), repeats=0)[0]
    ours = timed(lambda: gpucopy.embed(inputs.images[:count], embedder, progress=False))[0]
    results.add(f"{name}, array", compare(ours, {"float32": peer}, images_per_second=count / ours))
    for side in sides:
        folder = inputs.folder(count, side)
        files, workers = datasets.ImageFolder(folder, transforms.Compose(steps)), usable_cores() if on_gpu else 0
        loaders = [
            DataLoader(files, size, num_workers=workers, pin_memory=on_gpu) for size in ((256,) if on_gpu else (8, 32))
        ]
        peer = min(timed(functools.partial(eager, loader), repeats=0)[0] for loader in loaders)
        ours = timed(functools.partial(gpucopy.embed, folder, embedder, cache=False, progress=False), budget=3)[0]
        results.add(f"{name}, folder of {side} px", compare(ours, {"float32": peer}, images_per_second=count / ours))


def resizing(side):
    bicubic = transforms.Resize((side, side), transforms.InterpolationMode.BICUBIC)
    return [bicubic, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]


def dinov2(inputs, results, size="small", sides=(32, 256), on_cpu=96):
    weights = inputs.weights if size == "small" else random_dinov2(inputs.scratch, size)
    embedder = gpucopy.Embedder(f"dinov2-{size}", weights=weights, device=inputs.device)
    network = timm.create_model(f"vit_{size}_patch14_dinov2", img_size=224).eval().to(inputs.device)
    time_embedding(inputs, results, f"dinov2-{size}", embedder, network, resizing(224), sides, on_cpu)


def backbones(inputs, results):
    """The others, with random weights."""
    dinov2(inputs, results, "base", sides=(), on_cpu=32)
    dinov2(inputs, results, "large", sides=(), on_cpu=8)
    network = timm.create_model("resnet50.a1_in1k").eval()
    torch.save(network.state_dict(), weights := inputs.scratch / "resnet50.pt")
    embedder = gpucopy.Embedder("resnet50.a1_in1k", weights=weights, device=inputs.device)
    time_embedding(inputs, results, "resnet50", embedder, network.to(inputs.device), resizing(224), sides=())


def inception(inputs, results):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    weights = random_inception(inputs.scratch)
    network = FeatureExtractorInceptionV3("fid", ["2048"], weights).to(inputs.device)
    embedder = gpucopy.Embedder("inception", weights=weights, device=inputs.device)
    time_embedding(inputs, results, "inception", embedder, network, [transforms.PILToTensor()])


def audit(inputs, results):
    """On a CPU with the pixels backbone: DINOv2 would take hours."""
    on_gpu = inputs.device == "cuda"
    train, heldout = np.split(inputs.images, [50_000])
    generated = np.ascontiguousarray(train[: 50_000 if on_gpu else 10_000].transpose(0, 2, 1, 3))
    options = {"weights": inputs.weights} if on_gpu else {"backbone": "pixels"}
    options |= {"train": train, "heldout": heldout, "device": inputs.device, "progress": False}
    seconds, _ = timed(lambda: gpucopy.evaluate(generated, **options).save(inputs.scratch), repeats=1, budget=20)
    results.add(f"audit of {len(train)} / {len(heldout)} / {len(generated)}", {"gpucopy": seconds})
    if on_gpu:
        reference, samples = gpucopy.Reference(**options, audit_train=False), torch.from_numpy(generated[:5000]).cuda()
        results.add("one callback evaluation of 5000", {"gpucopy": timed(lambda: reference.evaluate(samples))[0]})


def overhead(inputs, results):
    """What a DINOv2-small run spends outside the backbone, from stand-in features beside the real thumbnails."""
    embedder = gpucopy.Embedder(weights=inputs.weights, device=inputs.device)
    count = 8 * embedder.batch_size
    per_image = timed(lambda: gpucopy.embed(inputs.images[:count], embedder, progress=False))[0] / count
    small = torch.from_numpy(inputs.images).permute(0, 3, 1, 2).contiguous().to(inputs.device)
    features = inputs.features(384, 62_000)[1][0].split([50_000, 10_000, 2000])
    pictures = small[:50_000], small[50_000:], small[:2000].mT.contiguous()
    train, heldout, generated = (Embedded(*pair, str) for pair in zip(features, pictures, strict=True))
    reference = gpucopy.Reference(train=train, heldout=heldout, device=inputs.device)
    first = timed(lambda: reference.evaluate(generated), repeats=0)[0]
    results.add("all but embedding, first evaluation", {"seconds": first, "of embedding": first / (62_000 * per_image)})
    later = timed(lambda: reference.evaluate(generated))[0]
    results.add("all but embedding, later ones", {"seconds": later, "of embedding": later / (2000 * per_image)})


def startup(_, results):
    commands = {"import torch": ["-c", "import torch"], "import gpucopy": ["-c", "import gpucopy"]}
    commands |= {"gpucopy.evaluate": ["-c", "from gpucopy import evaluate"], "--help": ["-m", "gpucopy", "--help"]}
    run = functools.partial(subprocess.run, check=True, capture_output=True)
    results.add(
        "start-up", {name: timed(functools.partial(run, [sys.executable, *line]))[0] for name, line in commands.items()}
    )


SECTIONS = {
    each.__name__: each
    for each in (knn, knn_sizes, knn_shapes, statistics, dinov2, inception, backbones, audit, overhead, startup)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=list(SECTIONS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--data", type=Path, help="the folder that benchmarks/prepare.py filled")
    parser.add_argument("--weights", help="DINOv2-small's weights, or 'random'; by default they are downloaded")
    parser.add_argument("--out", default="runs/speed.json")
    arguments = parser.parse_args()
    results = Results(arguments.out, machine=machine(arguments.device))
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(arguments, scratch)
        for section in arguments.sections:
            SECTIONS[section](inputs, results)


if __name__ == "__main__":
    main()
