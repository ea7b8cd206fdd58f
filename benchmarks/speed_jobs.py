"""The sections of speed.py that time whole jobs."""

import functools
import os
import subprocess
import sys

import numpy as np
import torch
from timing import timed
from torch.utils.data import DataLoader

import gpucopy
from gpucopy.embedding.embedded import Embedded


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
        reference = gpucopy.Reference(**options, audit_train=False)
        samples = torch.from_numpy(generated[:5000]).cuda()
        results.add("one callback evaluation of 5000", {"gpucopy": timed(lambda: reference.evaluate(samples))[0]})


def first_run(inputs, results):
    """`gpucopy evaluate` as a whole process, with no compiled kernels or features on disk."""
    train, heldout = np.split(inputs.images, [50_000])
    sets = {"train": train, "heldout": heldout, "generated": train[:10_000].transpose(0, 2, 1, 3)}
    command = [sys.executable, "-m", "gpucopy", "evaluate", "--device", inputs.device]
    command += ["--out", str(inputs.scratch / "first-run")]
    for role, images in sets.items():
        np.save(inputs.scratch / f"{role}.npy", images)
        command += [f"--{role}", str(inputs.scratch / f"{role}.npy")]
    if inputs.device == "cpu":
        command += ["--backbone", "pixels"]
    elif inputs.weights:
        command += ["--weights", inputs.weights]
    caches = {name: str(inputs.scratch / name) for name in ("GPUCOPY_CACHE", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR")}
    seconds, _ = timed(lambda: subprocess.run(command, env=os.environ | caches, check=True), repeats=0)
    results.add("gpucopy evaluate, first run, 50000 / 10000 / 10000", {"seconds": seconds})


def tight_memory(inputs, results):
    """Does the callback finish with 3 GB of the GPU free? On a CPU it is only a small trial of this section."""
    from pytorch_lightning import LightningModule, Trainer

    class Idle(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def sample(model, count):
        return torch.rand(count, 3, 32, 32, device=model.device)

    on_gpu = inputs.device == "cuda"
    train, heldout = np.split(inputs.images, [50_000]) if on_gpu else np.split(inputs.images[:1000], 2)
    options = {"weights": inputs.weights, "num_samples": 5000} if on_gpu else {"backbone": "pixels", "num_samples": 200}
    callback = gpucopy.MemorizationCallback(sample, train=train, heldout=heldout, progress=False, **options)
    trainer = Trainer(
        accelerator=inputs.device, devices=1, max_epochs=1, callbacks=[callback],
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
    )  # fmt: skip
    ballast_bytes = 0
    if on_gpu:
        torch.cuda.empty_cache()
        ballast_bytes = max(0, torch.cuda.mem_get_info()[0] - 3 * 10**9)
    ballast = torch.empty(ballast_bytes, dtype=torch.uint8, device=inputs.device)
    seconds, _ = timed(lambda: trainer.fit(Idle(), DataLoader(range(2))), repeats=0)
    row = {"finished": callback.report is not None, "seconds": seconds, "GB taken beforehand": ballast.nbytes / 1e9}
    results.add("the callback with 3 GB free", row)


def overhead(inputs, results):
    """What a DINOv2-small run spends outside the backbone, from stand-in features beside the real thumbnails."""
    embedder = gpucopy.Embedder(weights=inputs.weights, device=inputs.device)
    count = 8 * embedder.batch_size
    embedding_seconds, _ = timed(lambda: gpucopy.embed(inputs.images[:count], embedder, progress=False))
    per_image = embedding_seconds / count

    _, features = inputs.features(384, 50_000, 10_000, 2000)
    images = torch.from_numpy(inputs.images).permute(0, 3, 1, 2).contiguous().to(inputs.device)
    thumbnails = images[:50_000], images[50_000:], images[:2000].mT.contiguous()
    train, heldout, generated = (Embedded(*pair, name_at=str) for pair in zip(features, thumbnails, strict=True))
    reference = gpucopy.Reference(train=train, heldout=heldout, device=inputs.device)

    first, _ = timed(lambda: reference.evaluate(generated), repeats=0)
    results.add("all but embedding, first evaluation", {"seconds": first, "of embedding": first / (62_000 * per_image)})
    later, _ = timed(lambda: reference.evaluate(generated))
    results.add("all but embedding, later ones", {"seconds": later, "of embedding": later / (2000 * per_image)})


def startup(_, results):
    commands = {
        "import torch": ["-c", "import torch"],
        "import gpucopy": ["-c", "import gpucopy"],
        "gpucopy.evaluate": ["-c", "from gpucopy import evaluate"],
        "--help": ["-m", "gpucopy", "--help"],
    }
    seconds = {}
    for name, arguments in commands.items():
        run = functools.partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        seconds[name], _ = timed(run)
    results.add("start-up", seconds)
