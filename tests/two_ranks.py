"""What each of two real processes does for tests/test_ranks.py. Starting them is slow, so one pair does it all."""

import json
import os
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import gpucopy
from gpucopy import distributed
from gpucopy.callback import _with_whole_parameters
from gpucopy.cli import main
from tests.toy import FRESH, HELDOUT, TRAIN, Toy, ValidatingToy

RANK = int(os.environ["SLURM_PROCID"])
SAMPLES = torch.cat([TRAIN[:30], FRESH[:90]])
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def measure(own_samples, **options):
    metric = gpucopy.MemorizationMetric(
        **{"train": TRAIN, "backbone": nn.AdaptiveAvgPool2d(4), "device": "cpu"} | options
    )
    for batch in own_samples.split(25) if len(own_samples) else []:
        metric.update(batch)
    return {name: value.item() for name, value in metric.compute().items()} | {"counts": metric.report.counts}


def real_data():
    import datasets
    from accelerate.data_loader import prepare_data_loader
    from datasets.distributed import split_dataset_by_node

    whole = TensorDataset(TRAIN)
    rows = datasets.Dataset.from_dict({"image": list(TRAIN.numpy())}).with_format("torch")
    forms = {
        "whole": TRAIN,
        "DistributedSampler": DataLoader(whole, 32, sampler=DistributedSampler(whole)),
        "Accelerate": prepare_data_loader(DataLoader(whole, 32), num_processes=2, process_index=RANK),
        "split subset": Subset(whole, range(RANK, len(TRAIN), 2)),
        "split by node": split_dataset_by_node(rows, RANK, 2),
        "split stream": split_dataset_by_node(rows.to_iterable_dataset(4).with_format("torch"), RANK, 2),
        "uneven streams": iter(TRAIN.tensor_split([7])[RANK].split(64)),
        "whole stream in two orders": iter((TRAIN.flip(0) if RANK else TRAIN).split(64)),
    }
    return {name: measure(TRAIN[RANK::2], train=train) for name, train in forms.items()}


def metric():
    split = {"train": TRAIN.chunk(2)[RANK], "heldout": HELDOUT.chunk(2)[RANK]}
    return {
        "uneven": measure(SAMPLES.tensor_split([80])[RANK], heldout=HELDOUT),
        "one rank has none": measure(SAMPLES[: 0 if RANK else None], heldout=HELDOUT),
        "split real data": measure(SAMPLES.chunk(2)[RANK], **split),
        "alone": measure(SAMPLES, heldout=HELDOUT, sync_on_compute=False) if RANK == 0 else None,
    }


def fit(model, strategy, epochs, sample, **options):
    """The figures that were logged after each epoch, and the last report's counts."""
    logged = []

    def note(trainer, _):
        logged.append({name: value.item() for name, value in trainer.callback_metrics.items()})

    os.environ["LOCAL_RANK"] = str(RANK)  # tells Lightning that the processes are running already
    watch = gpucopy.MemorizationCallback(sample, backbone=nn.AdaptiveAvgPool2d(4), **options)
    callbacks = [watch, pl.callbacks.LambdaCallback(on_train_epoch_end=note)]
    two = {"accelerator": "cpu", "devices": 2, "strategy": strategy}
    pl.Trainer(**two, **QUIET, max_epochs=epochs, limit_train_batches=2, callbacks=callbacks).fit(model)
    return logged, watch.report.counts


class Sharded(Toy):
    """Each call of its network, in training and in `sample`, gathers the parameters from both ranks."""

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)


def fsdp2():
    calls = []

    def sample(model, count):
        calls.append(count)
        is_diverged = (RANK, model.current_epoch, count) == (0, 0, 64)
        return model.sample(count) * (torch.nan if is_diverged else 1)

    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return *fit(Sharded(1.0), strategy, 2, sample, num_samples=129, sample_batch_size=64), calls


def fsdp1():
    """Lightning's FSDPStrategy needs GPUs, so the model is wrapped here as that strategy wraps it."""
    model = nn.Linear(4, 4)
    expected = model.weight.detach().clone()
    wrapper = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    is_sharded = model.weight.shape != expected.shape
    with torch.no_grad():
        seen = _with_whole_parameters(wrapper, model, lambda: model(torch.eye(4)) - model.bias)
    return is_sharded, torch.allclose(seen.T, expected, atol=1e-6)


def ddp():
    calls = []

    def sample(model, count):
        calls.append([count, torch.rand(1).item()])
        return model.sample(count)

    return *fit(ValidatingToy(0.3), "ddp", 1, sample, num_samples=201), calls[1]


def download():
    def load():
        if not Path("downloaded").exists():
            time.sleep(0.3)
            with Path("downloaded").open("a") as file:
                file.write(f"by rank {RANK};")
        return Path("downloaded").read_text()

    with distributed.together():
        return distributed.download_once(load)


def long_preparation():
    """One rank reads for longer than the job's own process group would wait."""

    def slowly():
        time.sleep(2 * RANK)
        yield TRAIN.chunk(2)[RANK]

    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    rate = measure(SAMPLES.chunk(2)[RANK], train=slowly())["copy_rate"]
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))
    return rate


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # The command joins the job by Slurm's variables alone, and leaves it again.
    results = {"srun": main(["checkpoints", "run", *sys.argv[1:]])}
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store", timedelta(seconds=60), world_size=2, rank=RANK)
    for scenario in real_data, metric, fsdp2, fsdp1, download, long_preparation, ddp:
        torch.manual_seed(0)
        results[scenario.__name__] = scenario()
    Path(f"{RANK}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
