"""Workers prepare the images, large sets stay on disk, and running out of memory shrinks the work."""

import multiprocessing
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import gpucopy
from benchmarks import cases
from gpucopy.embedding import details, preparing, spool
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.pipeline import embed_set
from gpucopy.errors import InputError
from gpucopy.resize import resize
from tests.images import as_pixels, scenes, write_folder

SIZES = [(300, 260), (300, 260), (40, 40), (64, 100), (260, 300), (32, 32), (224, 224)]
MIXED = [scenes(1, 300, seed)[0, :height, :width] for seed, (height, width) in enumerate(SIZES)]
IMAGES = scenes(40)


def nchw(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None]


def embedded(source, backbone="pixels", **options):
    return embed_set(source, backbone, gpucopy.Settings(device="cpu", **options))


@pytest.fixture(params=["threads", "processes"])
def workers(request, monkeypatch):
    monkeypatch.setattr("gpucopy.sources.workers.IMAGES_PER_PROCESS", 0 if request.param == "processes" else 10**6)


def test_mixed_sizes_give_what_each_image_gives_alone(workers, dinov2, tmp_path):
    embedder = gpucopy.Embedder(weights=dinov2[1], device="cpu", precision="float32", batch_size=3)
    found = embedded(write_folder(tmp_path, MIXED), embedder)
    assert torch.allclose(found.features, torch.cat([embedder(nchw(image)) for image in MIXED]), atol=1e-4)
    thumbnails = torch.cat([resize(nchw(image), 32, 32) for image in MIXED])
    assert (found.thumbnails.float() - thumbnails).abs().mean() < 0.5  # large images shrink in steps
    assert torch.equal(embedded(MIXED).thumbnails, thumbnails)  # but not where the thumbnails are the features
    assert found.details.sizes.tolist() == list(map(list, SIZES))
    large = torch.cat([resize(nchw(image), 96, 96) for image in MIXED if details.is_large(*image.shape[:2])])
    assert (found.details.luminance - details.to_luminance(large)).abs().mean() < 0.5
    assert len(found.details.patches) == len(large)


def test_the_original_of_sharp_print_is_recognised_until_it_changes(tmp_path):
    page = cases.form_page(np.random.default_rng(0))
    found = embedded(write_folder(tmp_path, [page]), nn.AdaptiveAvgPool2d(2))
    assert torch.equal(found.picture(0), nchw(page)[0])
    write_folder(tmp_path, [page[::-1]])
    assert found.picture(0).shape == (3, 32, 32)


def test_a_users_module_gets_images_at_their_own_size(workers, tmp_path):
    class Size(nn.Module):
        def forward(self, images):
            return torch.tensor([images.shape[2:]] * len(images))

    assert embedded(write_folder(tmp_path, MIXED), Size()).features.tolist() == list(map(list, SIZES))


def test_workers_stop_after_an_error(workers, tmp_path):
    before = set(multiprocessing.active_children())
    with pytest.raises(InputError, match="larger than an image"):
        embedded(write_folder(tmp_path, MIXED), crop=100)
    assert set(multiprocessing.active_children()) == before


def test_many_jobs_keep_their_order(workers, tmp_path, monkeypatch):
    monkeypatch.setattr("gpucopy.sources.source.Source.job_size", 1)
    assert torch.equal(embedded(write_folder(tmp_path, IMAGES)).features, as_pixels(IMAGES))


def test_running_out_of_memory_shrinks_the_work(monkeypatch):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    expected = embedded(IMAGES, network).features

    def refuse_more_than_five(images, *rest, **named):
        if len(images) > 5:
            raise torch.OutOfMemoryError
        return images

    def refuse_once(images, *rest, **named):
        monkeypatch.setattr(preparing, "upload", torch.Tensor.to)
        raise torch.OutOfMemoryError

    monkeypatch.setattr("gpucopy.embedding.batching.upload", refuse_more_than_five)
    monkeypatch.setattr(preparing, "upload", refuse_once)
    assert torch.equal(embedded(IMAGES, network, batch_size=32).features, expected)


def is_file_backed(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, _, _, _, inode, *_ = line.split()
        start, stop = (int(address, 16) for address in addresses.split("-"))
        if start <= tensor.data_ptr() < stop:
            return inode != "0"
    return False


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr("gpucopy.storage.MIN_MAPPED_BYTES", 50_000)
    monkeypatch.setattr("gpucopy.embedding.pipeline.SHARD", 10)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cached_sources_and_feature_files_stay_on_disk(small_is_large, tmp_path):
    folder, pixels = write_folder(tmp_path / "images", IMAGES), as_pixels(IMAGES)
    embedded(folder).save(tmp_path / "set.safetensors")
    np.save(tmp_path / "features.npy", pixels.numpy())
    np.save(tmp_path / "half.npy", pixels.half().numpy())
    for source in folder, *tmp_path.glob("*.*"):
        found = embedded(source)
        assert torch.allclose(found.features, pixels, atol=1e-3)
        assert is_file_backed(found.features)
        assert found.thumbnails is None or is_file_backed(found.thumbnails)
        found.features.zero_()  # as a user may
        assert torch.allclose(embedded(source).features, pixels, atol=1e-3)
    assert not is_file_backed(embedded(folder, cache=False).features)


@pytest.mark.parametrize("room", [0, 20_000, 70_000])
def test_a_full_disk_moves_the_rows_to_memory(room, small_is_large, tmp_path, monkeypatch):
    def write_until_full(file, content):
        fitting = max(0, room - file.tell())
        file.write(content[:fitting])
        if len(content) > fitting:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(spool, "_write_all", write_until_full)
    rows, joined = torch.arange(30_000, dtype=torch.float32).view(30, -1), spool.Spool(tmp_path)
    with pytest.warns(match="No space left"):
        for part in rows.split(7):
            joined.append(part)
    assert torch.equal(joined.finish(), rows)


def test_home_expands_in_stored_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    embedded([Image.fromarray(IMAGES[0])]).save("~/out/set.safetensors")
    assert (tmp_path / "out" / "set.safetensors").is_file()
    assert len(Embedded.load("~/out/set.safetensors")) == 1
