import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import gpucopy
from gpucopy.cli import main
from gpucopy.embedding import cache, pipeline
from tests.images import as_pixels, scenes, write_folder, write_mnist

IMAGES = scenes(40)


@pytest.fixture
def embed(tmp_path, monkeypatch):
    """Embeds a folder in shards of ten. Returns the features, and how many shards were computed."""
    computed, original = [], pipeline.embed_jobs
    monkeypatch.setattr(pipeline, "SHARD", 10)
    monkeypatch.setattr(pipeline, "embed_jobs", lambda *arguments: computed.append(1) or original(*arguments))
    write_folder(tmp_path, IMAGES, "{}.bmp")

    def run(source=tmp_path, backbone="pixels", **options):
        computed.clear()
        return gpucopy.embed(source, backbone, **options).cpu(), len(computed)

    return run


def shards():
    return sorted(cache.cache_folder().glob("*/*.safetensors"))


def test_second_run_computes_nothing(embed, device):
    (first, computed), (second, recomputed) = embed(device=device), embed(device=device)
    assert (computed, recomputed) == (4, 0)
    assert torch.equal(first, second)


def test_edits_are_noticed_even_with_the_old_size_and_time(embed, tmp_path):
    embed()
    images, before = IMAGES.copy(), (tmp_path / "15.bmp").stat()
    images[15] = IMAGES[0]
    Image.fromarray(images[15]).save(tmp_path / "15.bmp")
    os.utime(tmp_path / "15.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    features, computed = embed()
    assert torch.equal(features, as_pixels(images))
    assert computed == 1

    Image.fromarray(images[1]).save(tmp_path / "40.bmp")
    (tmp_path / "39.bmp").unlink()
    assert torch.equal(embed()[0], as_pixels([*images[:39], images[1]]))
    assert len(shards()) == 4


def test_key_covers_weights_precision_and_preprocessing(embed, tmp_path_factory):
    import timm

    weights, found = tmp_path_factory.mktemp("weights") / "net.pt", []
    for _ in range(2):
        torch.save(timm.create_model("test_resnet").state_dict(), weights)
        found.append(embed(backbone="test_resnet", weights=weights, precision="float32"))
    assert not torch.equal(found[0][0], found[1][0])
    options = [{"precision": "float32"}, {"precision": "bfloat16"}, {"precision": "float32", "crop": 20}]
    assert [embed(backbone="test_resnet", weights=weights, **each)[1] for each in options] == [0, 4, 4]


def test_what_cannot_be_identified_is_not_cached(embed):
    embed(IMAGES)
    embed(cache=False)
    assert shards() == []


def test_truncated_shard_is_the_only_one_redone(embed):
    embed()
    shards()[2].write_bytes(shards()[2].read_bytes()[:-100])
    features, computed = embed()
    assert torch.equal(features, as_pixels(IMAGES))
    assert (computed, embed()[1]) == (1, 0)


def test_full_disk_costs_only_the_caching(embed, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(os, "fsync", full)
        assert torch.equal(embed()[0], as_pixels(IMAGES))
    assert not [path for path in cache.cache_folder().rglob("*") if path.is_file()]


def test_killed_run_resumes(embed, tmp_path):
    program = """
import os, sys, gpucopy
from gpucopy.embedding import pipeline
pipeline.SHARD, writes = 10, iter(range(3))  # the entry's description, and two shards
os.fsync = lambda _: next(writes, None) is not None or os.kill(os.getpid(), 9)
gpucopy.embed(sys.argv[1], "pixels")
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -signal.SIGKILL
    features, computed = embed()
    assert torch.equal(features, as_pixels(IMAGES))
    assert computed == 2


def test_embed_and_cache_commands(tmp_path, capsys):
    np.save(tmp_path / "images.npy", IMAGES)
    out = str(tmp_path / "features.safetensors")
    assert main(["embed", str(tmp_path / "images.npy"), "--backbone", "pixels", "--out", out]) == 0
    assert torch.equal(gpucopy.embed(out), as_pixels(IMAGES))
    (cache.cache_folder() / "not ours").mkdir()
    main(["cache", "--clear"])
    assert "images.npy" in capsys.readouterr().out
    assert [path.name for path in cache.cache_folder().iterdir()] == ["not ours"]


def test_patterns_with_the_same_file_names_keep_their_own_shards(embed, tmp_path_factory):
    patterns = [f"{tmp_path_factory.mktemp(name)}/*.npy" for name in "ab"]
    for pattern, images in zip(patterns, np.split(IMAGES, 2), strict=True):
        np.save(pattern.replace("*", "0"), images)
    assert [embed(pattern)[1] for pattern in patterns * 2] == [2, 2, 0, 0]


def test_a_saved_hugging_face_data_set(embed, tmp_path_factory):
    datasets, folder = pytest.importorskip("datasets"), tmp_path_factory.mktemp("saved")
    for images in IMAGES[:20], IMAGES[20:]:
        datasets.Dataset.from_dict({"image": list(map(Image.fromarray, images))}).save_to_disk(folder)
        (first, computed), (second, recomputed) = embed(folder), embed(folder)
        assert (computed, recomputed) == (2, 0)
        assert torch.equal(first, second) and torch.equal(first, as_pixels(images))


def test_a_torchvision_data_set_by_name(embed, tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for grey in IMAGES[:20, ..., 0], IMAGES[20:, ..., 0]:
        write_mnist(root, grey)
        (first, computed), (second, recomputed) = (embed(f"torchvision:MNIST:test:{root}") for _ in range(2))
        assert (computed, recomputed) == (2, 0)
        assert torch.equal(first, second) and torch.equal(first, embed(grey)[0])
