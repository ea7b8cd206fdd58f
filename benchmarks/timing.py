"""What the speed benchmarks share: a clock, the machine's description and stand-in data."""

import json
import statistics
import time
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

from gpucopy.hardware import cpu_has

# A sixth of the axes holds 88% of the variance, or 60% as for DINOv2-small's class tokens on CIFAR-10.
SPECTRA = {"steep": 0.6, "shallow": 0.37}


def timed(work, repeats=3, budget=6.0):
    """The median seconds of `work`, and its result. A first call warms up, unless it alone uses the budget."""
    times = []
    while len(times) <= repeats and sum(times) < budget:
        _synchronize()
        start = time.perf_counter()
        result = work()
        _synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times), result


def _synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def compare(ours, peers, **more):
    """One row of a table: seconds for gpucopy and each peer, and the ratio to the fastest peer."""
    return {"gpucopy": ours, **peers, "ratio": min(peers.values()) / ours, **more}


def machine(device):
    sets = ("avx2", "avx512_f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "amx_bf16")
    return {
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "instructions": [name for name in sets if cpu_has(name)],
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


class Results:
    """Prints each row as it comes, and keeps the file whole if a later benchmark fails."""

    def __init__(self, path, **header):
        self.path, self.rows = Path(path), header
        self.path.parent.mkdir(parents=True, exist_ok=True)
        print(header, flush=True)

    def add(self, name, row):
        self.rows[name] = {key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in row.items()}
        print(name, self.rows[name], flush=True)
        self.path.write_text(json.dumps(self.rows, indent=1) + "\n")


def synthetic_features(count, dimensions, device, seed, spectrum="steep"):
    """Clustered, with a decaying spectrum."""
    shared, own = (torch.Generator(device).manual_seed(each) for each in (0, seed))
    mixing = torch.randn(dimensions, dimensions, generator=shared, device=device)
    mixing *= torch.arange(1, dimensions + 1, device=device)[:, None] ** -SPECTRA[spectrum]
    centres = torch.randn(1000, dimensions, generator=shared, device=device)
    points = torch.randn(count, dimensions, generator=own, device=device)
    return points.add_(centres[torch.randint(1000, (count,), generator=own, device=device)]) @ mixing


def random_dinov2(folder, size="small"):
    path = Path(folder, f"dinov2-{size}.safetensors")
    torch.manual_seed(0)
    save_file(timm.create_model(f"vit_{size}_patch14_dinov2", img_size=224, init_values=0.1).state_dict(), path)
    return str(path)


def random_inception(folder):
    """Weights for the FID network, whose layers have the names and shapes of torchvision's Inception."""
    from torchvision.models import inception_v3

    torch.manual_seed(0)
    network = inception_v3(num_classes=1008, aux_logits=False, init_weights=False)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), path := Path(folder, "inception.pt"))
    return str(path)
