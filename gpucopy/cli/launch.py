"""Joins the job of several processes that a command was started in."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from gpucopy import distributed
from gpucopy.cli.common import Options
from gpucopy.errors import GpucopyError, brief
from gpucopy.hardware import pick_device


@contextmanager
def torchrun(options: Options) -> Iterator[None]:
    """Join the job that torchrun started, if it did."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if on_gpu := pick_device(options.get("device")).type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # A rank whose share was cached waits for one whose share was not.
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(hours=24))
    try:
        with distributed.together():
            yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):  # gloo raises the plain type
            raise GpucopyError(f"another process of this job has stopped: {brief(error)}") from error
        raise
    finally:
        if not (on_gpu and sys.exception()):  # NCCL would wait for the others, while gloo's threads abort the exit
            dist.destroy_process_group()
