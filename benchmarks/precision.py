"""Do 16 bits move the results? python benchmarks/precision.py --help.

On a CPU without instructions for it, products take half-precision operands, are summed in float32 and rounded once,
as such instructions do it. torch's own fallback is seven times slower.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import timm
import torch
from timing import Results, machine
from torch.nn.functional import conv2d, linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

import gpucopy
from gpucopy.hardware import network_dtype, pick_device
from gpucopy.settings import ROLES


class Emulated(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (linear, conv2d):
            widened = (each.float() if isinstance(each, torch.Tensor) else each for each in arguments)
            return function(*widened).to(arguments[0].dtype)
        if function is scaled_dot_product_attention:
            half = arguments[0].dtype
            queries, keys, values = (each.float() for each in arguments)
            weights = (queries / queries.shape[-1] ** 0.5 @ keys.mT).softmax(-1)
            return (weights.to(half).float() @ values).to(half)
        return function(*arguments, **options or {})


def imagenet_inception(folder):
    """torchvision's trained weights fit the FID network, for where its own cannot be downloaded."""
    torch.manual_seed(0)  # for the unused classifier, which is part of the cache's key
    trained = timm.create_model("inception_v3.tv_in1k", pretrained=True, num_classes=1008)
    torch.save(trained.state_dict(), path := Path(folder, "inception.pt"))
    return path


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    for role in ROLES:
        parser.add_argument(f"--{role}", required=True)
    parser.add_argument("--backbone", default="dinov2-small")
    parser.add_argument("--weights", help="a file, or 'imagenet' for Inception; by default they are downloaded")
    parser.add_argument("--half", default="bfloat16", choices=["bfloat16", "float16", "int16"])
    parser.add_argument("--out", default="runs/precision.json")
    arguments = parser.parse_args()
    device = pick_device()
    weights = imagenet_inception(scratch) if arguments.weights == "imagenet" else arguments.weights
    is_native = getattr(torch, arguments.half) in (network_dtype(device), torch.int16)
    emulated = device.type == "cpu" and not is_native
    results = Results(arguments.out, machine=machine(device.type), emulated=emulated)

    def embed(precision, **options):
        embedder = gpucopy.Embedder(arguments.backbone, weights=weights, precision=precision)
        return {role: gpucopy.embed(getattr(arguments, role), embedder, **options) for role in ROLES}

    full = embed("float32")
    with Emulated() if emulated else contextlib.nullcontext():
        half = embed(arguments.half, cache=False)
    for name, sets in ("float32", full), (arguments.half, half):
        row = {f"C_T, seed {seed}": gpucopy.ct_test(**sets, seed=seed).statistic for seed in range(3)}
        row["Fréchet distance"] = f"{gpucopy.frechet_distance(sets['generated'], real=sets['train']):.3f}"
        moved = (sets["train"] - full["train"]).norm(dim=1) / full["train"].norm(dim=1)
        results.add(name, row | {"features moved by": float(moved.mean())})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
