"""Real processes over gloo, each with a share of the training set, against one process that has it all."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import sharded_jobs

RANKS = 2


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    environment = os.environ | {"GPUCOPY_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    commands = [[sys.executable, "-m", "tests.sharded_jobs", str(rank), str(RANKS)] for rank in range(RANKS)]
    processes = [subprocess.Popen(command, cwd=folder, env=environment) for command in commands]
    try:
        assert [process.wait(600) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(RANKS)]


def roughly(value):
    """Sums over ranks round differently."""
    if isinstance(value, dict):
        return {name: roughly(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, rel=1e-5, abs=1e-6) if isinstance(value, float) else value


@pytest.fixture
def compare(ranks, tmp_path, monkeypatch):
    """Checks every rank against one process. Returns the report, and the ranks' numbers of rows by name."""
    monkeypatch.chdir(tmp_path)

    def compare(job):
        alone, shared = job(), [rank[job.__name__] for rank in ranks]
        whole, shares = alone.pop("held"), [result.pop("held") for result in shared]
        held = {name: [share[name] for share in shares] for name in whole}
        assert {name: sum(counts) for name, counts in held.items()} == whole
        assert shared[0] == roughly(alone)
        assert all(result == shared[0] for result in shared)
        return alone["stored"], held

    return compare


def sources(report):
    return {copy["index"]: copy["source"] for copy in report["copies"]}


def test_a_merged_search_is_exact_and_gives_ties_to_the_lower_row(ranks):
    assert [rank["search"] for rank in ranks] == [[True] * 4] * RANKS


def test_features(compare):
    report, held = compare(sharded_jobs.features)
    assert sources(report) == {index: 40 * index % 700 for index in range(20)}
    assert {"frechet_distance", "kernel_distance", "coverage", "fld"} <= set(report["quality"])
    assert max(held["features"]) <= 400


def test_few_dimensions(compare):
    report, _ = compare(sharded_jobs.few_dimensions)
    assert "ball" in {copy["by"] for copy in report["copies"]}


def test_a_rank_without_images(compare):
    report, held = compare(sharded_jobs.on_one_rank)
    assert (sources(report), min(held["features"])) == ({index: 10 + index for index in range(5)}, 0)


def test_files_with_variants_and_duplicates(compare):
    report, held = compare(sharded_jobs.files)
    assert set(sources(report)) == {*range(10), 20, 21, 25, 26}
    assert (held["luminance"][0], max(held["thumbnails"]) < 30) == (0, True)


def test_crops_and_parts(compare):
    report, held = compare(sharded_jobs.regions)
    assert (sources(report), max(held["regions"]) <= 8) == ({0: 2, 1: 13}, True)
