"""Joins the job of several processes that torchrun or Slurm's srun started a command in."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from gpucopy import distributed
from gpucopy.cli.common import Options
from gpucopy.errors import GpucopyError, brief
from gpucopy.hardware import pick_device

SLURM_PORTS = range(15000, 30000)  # below those that Linux hands out by itself


class Job(NamedTuple):
    size: int
    rank: int
    local_rank: int  # among the processes on this machine
    address: str  # where the processes meet, as torch.distributed's init_method


def find_job(environment: Mapping[str, str]) -> Job | None:
    """torchrun counts first, since srun may have started it."""
    if "LOCAL_RANK" in environment:
        size, rank = int(environment.get("WORLD_SIZE", 1)), int(environment.get("RANK", 0))
        return Job(size, rank, int(environment["LOCAL_RANK"]), "env://")
    # SLURM_NTASKS is also set where only one process runs: in a batch script, and in the shell of `srun --pty`.
    if "SLURM_STEP_NUM_TASKS" in environment and "SLURM_PTY_PORT" not in environment:
        size, rank = int(environment["SLURM_STEP_NUM_TASKS"]), int(environment["SLURM_PROCID"])
        return Job(size, rank, int(environment["SLURM_LOCALID"]), _slurm_address(environment))
    return None


def _slurm_address(environment: Mapping[str, str]) -> str:
    host = environment.get("MASTER_ADDR") or _first_host(environment["SLURM_STEP_NODELIST"])
    # Seldom the same for two steps that share a machine, and the same for all the processes of one.
    step_number = 101 * int(environment["SLURM_JOB_ID"]) + int(environment.get("SLURM_STEP_ID", 0))
    port = environment.get("MASTER_PORT") or SLURM_PORTS[step_number % len(SLURM_PORTS)]
    return f"tcp://{host}:{port}"


def _first_host(node_list: str) -> str:
    """
    >>> _first_host("gpu[07-09,12],cpu3")
    'gpu07'
    """
    first_of_each_range = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list)
    return first_of_each_range.split(",")[0]


@contextmanager
def joined_job(options: Options) -> Iterator[None]:
    """Share the work in this block with the job's other processes, if there are any."""
    job = find_job(os.environ)
    if job is None or job.size == 1:
        yield
        return
    on_gpu = pick_device(options.get("device")).type == "cuda"
    if on_gpu:  # with --gpus-per-task, each process sees only its own GPU
        torch.cuda.set_device(job.local_rank % torch.cuda.device_count())
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, job.address, distributed.TIMEOUT, world_size=job.size, rank=job.rank)
    try:
        with distributed.together(group=dist.group.WORLD):
            yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):  # gloo raises a plain RuntimeError
            raise GpucopyError(f"another process of this job has stopped: {brief(error)}") from error
        raise
    finally:
        # After an error, NCCL would wait here for the others. gloo must always be shut down, or its threads abort.
        if not (on_gpu and sys.exception()):
            dist.destroy_process_group()
