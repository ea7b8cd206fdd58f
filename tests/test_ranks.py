"""Two real processes over gloo, started with the variables that Slurm's srun sets. They run tests/two_ranks.py."""

import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gpucopy
from gpucopy.cli.launch import find_job
from tests.toy import FRESH, HELDOUT, TRAIN, Toy

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    np.save(folder / "train.npy", TRAIN)
    (folder / "run").mkdir()
    torch.save(Toy(0.5).state_dict(), folder / "run/1.pt")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | STEP | {"MASTER_PORT": str(port), "GPUCOPY_CACHE": str(folder), "OMP_NUM_THREADS": "1"}
    shared |= {"PYTHONPATH": str(Path(__file__).parents[1]), "CUDA_VISIBLE_DEVICES": "", "MASTER_ADDR": ""}
    options = ["--train=train.npy", "--model=tests.toy.Toy", "--backbone=pixels", "--num-samples=60", "--no-quality"]
    command = [sys.executable, "-m", "tests.two_ranks", *options]
    processes = [
        subprocess.Popen(command, cwd=folder, env=shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})
        for rank in "01"
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def test_real_data_is_used_whole_and_once_however_it_was_split(ranks):
    for rank in ranks:
        for form, figures in rank["real_data"].items():
            assert (figures["copy_rate"], figures["counts"]["train"]) == (1, len(TRAIN)), form


def test_the_metric_equals_that_of_one_process(ranks):
    samples, backbone = torch.cat([TRAIN[:30], FRESH[:90]]), torch.nn.AdaptiveAvgPool2d(4)
    report = gpucopy.evaluate(samples, train=TRAIN, heldout=HELDOUT, backbone=backbone, device="cpu")
    computed = [figures for rank in ranks for figures in rank["metric"].values() if figures]
    assert computed == [report.metrics() | {"counts": report.counts}] * 7


def test_fsdp2_gets_as_many_calls_on_each_rank_also_when_one_diverges(ranks):
    for logged, counts, _ in (rank["fsdp2"] for rank in ranks):
        rates = [epoch["gpucopy/copy_rate"] for epoch in logged]
        assert (math.isnan(rates[0]), rates[1], counts["generated"]) == (True, 1, 129)
    assert [rank["fsdp2"][2] for rank in ranks] == [[2, 64, 64, 1]] * 2


def test_fsdp1_samples_with_whole_parameters(ranks):
    assert [rank["fsdp1"] for rank in ranks] == [[True, True]] * 2


def test_ddp_ranks_draw_different_noise_and_log_the_same_values(ranks):
    (rates, counts, first), (other_rates, _, second) = (rank["ddp"] for rank in ranks)
    assert (first[0], second[0], counts) == (100, 101, {"generated": 201, "train": 300, "heldout": 200})
    assert first[1] != second[1]
    assert rates == other_rates
    assert rates[0]["gpucopy/copy_rate"] == 60 / 201


def test_one_rank_downloads(ranks):
    assert [rank["download"] for rank in ranks] == ["by rank 0;"] * 2


def test_a_long_preparation_outlasts_the_jobs_timeout(ranks):
    assert [rank["long_preparation"] for rank in ranks] == [0.25, 0.25]


def test_srun_shares_a_sweep(ranks, folder):
    (row,) = json.loads((folder / "gpucopy-checkpoints/checkpoints.json").read_text())["checkpoints"]
    report = gpucopy.Report.load((folder / "gpucopy-checkpoints" / row["report"]).parent)
    assert [rank["srun"] for rank in ranks] == [0, 0]
    # Each rank drew a batch of 30, of which the first half are copies.
    assert sorted(copy.index for copy in report.copies) == [*range(15), *range(30, 45)]


def test_which_launchers_make_a_job():
    task = {"SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
    on_two_machines = STEP | task | {"SLURM_STEP_NODELIST": "gpu[07-08]"}
    assert find_job(on_two_machines) == (2, 1, 0, "tcp://gpu07:15707")
    assert find_job(on_two_machines | {"LOCAL_RANK": "3", "RANK": "7", "WORLD_SIZE": "8"}) == (8, 7, 3, "env://")
    assert find_job(task | {"SLURM_NTASKS": "4"}) is None  # a batch script
    assert find_job(on_two_machines | {"SLURM_PTY_PORT": "1"}) is None  # an interactive shell
