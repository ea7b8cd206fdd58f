"""Does half precision move the results? python benchmarks/precision.py --help.

On a CPU without bfloat16 instructions, products take bfloat16 operands, are summed in float32 and rounded once, as
those instructions do it. torch's own fallback is eight times slower.
"""

import argparse
import contextlib

import torch
from timing import Results, machine
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

import gpucopy
from gpucopy.hardware import network_dtype, pick_device
from gpucopy.settings import ROLES


class EmulatedBfloat16(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is linear:
            return linear(*(each.float() for each in arguments)).to(arguments[0].dtype)
        if function is scaled_dot_product_attention:
            queries, keys, values = (each.float() for each in arguments)
            weights = (queries / queries.shape[-1] ** 0.5 @ keys.mT).softmax(-1)
            return (weights.bfloat16().float() @ values).bfloat16()
        return function(*arguments, **options or {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for role in ROLES:
        parser.add_argument(f"--{role}", required=True)
    parser.add_argument("--weights", help="DINOv2-small's weights; by default they are downloaded")
    parser.add_argument("--out", default="runs/precision.json")
    arguments, device = parser.parse_args(), pick_device()
    emulated = network_dtype(device) == torch.float32
    results = Results(arguments.out, machine=machine(device.type), emulated=emulated)

    def embed(**options):
        return {role: gpucopy.embed(getattr(arguments, role), weights=arguments.weights, **options) for role in ROLES}

    full = embed(precision="float32")
    with EmulatedBfloat16() if emulated else contextlib.nullcontext():
        half = embed(precision="bfloat16" if emulated else "auto", cache=False)
    for name, sets in ("float32", full), ("half", half):
        row = {f"C_T, seed {seed}": gpucopy.ct_test(**sets, seed=seed).statistic for seed in range(3)}
        row["Fréchet distance"] = gpucopy.frechet_distance(sets["generated"], real=sets["train"])
        row["features moved by"] = float(
            ((sets["train"] - full["train"]).norm(dim=1) / full["train"].norm(dim=1)).mean()
        )
        results.add(name, row)


if __name__ == "__main__":
    main()
