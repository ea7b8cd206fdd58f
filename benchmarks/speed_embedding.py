"""The sections of speed.py that time the backbones, beside the same networks as a user would run them."""

import copy
import functools

import timm
import torch
from PIL import Image
from timing import compare, random_dinov2, random_inception, timed
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import gpucopy
from gpucopy.backbones.dinov2 import MEAN, STD
from gpucopy.hardware import exact_math, usable_cores


def autocast_forms(network, device):
    """Functions of a batch, by name. torch-fidelity's network takes bytes, so autocast sets its precision."""
    half = torch.float16 if device == "cuda" else torch.bfloat16
    fast_network = torch.compile(network) if device == "cuda" else network

    def in_half_precision(batch):
        with torch.autocast(device, half):
            return fast_network(batch.contiguous(memory_format=torch.channels_last))

    return {"float32": network, "compiled float16" if device == "cuda" else "bfloat16": in_half_precision}


def cast_forms(network, device):
    """As `autocast_forms`, for a timm model, which is faster cast as a whole than under autocast."""
    half = torch.float16 if device == "cuda" else torch.bfloat16
    cast = copy.deepcopy(network).to(half, memory_format=torch.channels_last)
    fast_network = torch.compile(cast) if device == "cuda" else cast

    def in_half_precision(batch):
        return fast_network(batch.to(half, memory_format=torch.channels_last))

    return {"float32": network, "compiled float16" if device == "cuda" else "bfloat16": in_half_precision}


def time_embedding(inputs, results, name, embedder, peers, steps, folders=(), cpu_count=48):
    """From an array the peers are given ready batches. From a folder, on a GPU, they get a worker for every core."""
    on_gpu = inputs.device == "cuda"
    count, batch_size = (16_384, 256) if on_gpu else (cpu_count, 8)
    transform = transforms.Compose(steps)

    @exact_math()
    def run_peer(peer, batches):
        return [peer(batch.to(inputs.device, non_blocking=True)) for batch, *_labels in batches]

    def add_row(source_name, source, batches):
        times = {form: timed(functools.partial(run_peer, peer, batches), repeats=0)[0] for form, peer in peers.items()}
        ours, _ = timed(lambda: gpucopy.embed(source, embedder, cache=False, progress=False), budget=2)
        results.add(f"{name}, {source_name}", compare(ours, times, images=count, images_per_second=count / ours))

    batch = torch.stack([transform(Image.fromarray(image)) for image in inputs.images[:batch_size]]).to(inputs.device)
    for peer in peers.values():
        run_peer(peer, [[batch]])  # warms up, and compiles
    add_row("array", inputs.images[:count], [[batch]] * (count // batch_size))
    for kind in folders:
        folder = inputs.folder(count, kind)
        files = datasets.ImageFolder(folder, transform)
        workers = usable_cores() if on_gpu else 0
        add_row(f"folder of {kind}", folder, DataLoader(files, batch_size, num_workers=workers, pin_memory=on_gpu))


def resizing(side):
    bicubic = transforms.Resize((side, side), transforms.InterpolationMode.BICUBIC)
    return [bicubic, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]


def dinov2(inputs, results, size="small", folders=("mixed JPEGs",), cpu_count=48):
    name = f"dinov2-{size}"
    weights = inputs.weights if size == "small" else random_dinov2(inputs.scratch, size)
    embedder = gpucopy.Embedder(name, weights=weights, device=inputs.device)
    network = timm.create_model(f"vit_{size}_patch14_dinov2", img_size=224).eval().to(inputs.device)
    peers = cast_forms(network, inputs.device)
    time_embedding(inputs, results, name, embedder, peers, resizing(224), folders, cpu_count)


def backbones(inputs, results):
    """The others, with random weights."""
    dinov2(inputs, results, "base", folders=(), cpu_count=16)
    dinov2(inputs, results, "large", folders=(), cpu_count=8)
    network = timm.create_model("resnet50.a1_in1k").eval()
    weights = inputs.scratch / "resnet50.pt"
    torch.save(network.state_dict(), weights)
    embedder = gpucopy.Embedder("resnet50.a1_in1k", weights=weights, device=inputs.device)
    peers = cast_forms(network.to(inputs.device), inputs.device)
    time_embedding(inputs, results, "resnet50", embedder, peers, resizing(224))


def inception(inputs, results):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    weights = random_inception(inputs.scratch)
    network = FeatureExtractorInceptionV3("fid", ["2048"], weights).to(inputs.device)
    embedder = gpucopy.Embedder("inception", weights=weights, device=inputs.device)
    peers = autocast_forms(network, inputs.device)
    time_embedding(inputs, results, "inception", embedder, peers, [transforms.PILToTensor()])
