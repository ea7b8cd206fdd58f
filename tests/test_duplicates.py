from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpucopy
from gpucopy.bench.planting import distort
from gpucopy.cli import main
from tests.images import scenes, write_folder
from tests.test_report import rows
from tests.test_verification import PHOTOS

IMAGES = scenes(300)


def rng():
    return np.random.default_rng(0)


def clusters(images, **options):
    return gpucopy.find_duplicates(images, backbone="pixels", **options).clusters


def test_clusters_of_every_size(device):
    many = distort(IMAGES[:1].repeat(60, 0), "noise 4, jpeg 80, mirrored", rng())
    few = distort(IMAGES[[1, 1, 2]], "jpeg 70, exact, shifted 1", rng())
    found = clusters(np.concatenate([IMAGES[:200], many, few]), device=device)
    assert list(map(sorted, found)) == [[0, *range(200, 260)], [1, 260, 261], [2, 262]]


def test_the_largest_uncropped_image_is_kept():
    smaller, cropped = distort(PHOTOS[:1] * 2, "smaller 2, crop 80", rng())
    assert clusters([smaller, cropped, *PHOTOS]) == [[2, 0, 1]]


def test_a_slow_pan_is_not_one_cluster():
    strip = np.concatenate(PHOTOS[:1] + PHOTOS[3:5], axis=1)[64:192]
    found = clusters([strip[:, left : left + 128] for left in range(0, 400, 8)])
    assert len(found) > 3
    assert all(8 * (max(cluster) - min(cluster)) < 128 for cluster in found)


def test_a_collage_does_not_join_its_photographs():
    collage = np.concatenate([PHOTOS[0], PHOTOS[4]], axis=1)
    found = gpucopy.find_duplicates([collage, PHOTOS[0], PHOTOS[4], PHOTOS[3]]).clusters
    assert len(found) == 1
    assert not {1, 2} <= set(found[0])


def test_white_logos_are_not_one_picture(tmp_path):
    for number, alpha in enumerate(IMAGES[[0, 1, 2, 0], :, :, 0]):
        Image.fromarray(np.dstack([np.full_like(IMAGES[0], 255), alpha])).save(tmp_path / f"{number}.png")
    assert all(set(cluster) == {0, 3} for cluster in clusters(tmp_path))


def test_ready_made_features():
    features = rng().standard_normal((200, 64))
    assert clusters(np.concatenate([features, features[:1], features[5:6] + 0.01])) == [[0, 200], [5, 201]]


@pytest.mark.parametrize("private", [False, True])
def test_the_command_lists_and_removes_duplicates(private, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("set"), [*IMAGES[:40], *distort(IMAGES[:2], "jpeg 80, exact", rng())], "secret-{}.png")
    write_folder(Path("test"), [*IMAGES[100:110], IMAGES[7, :, ::-1]], "secret-{}.png")
    command = [
        "duplicates",
        "set",
        "--heldout",
        "test",
        "--backbone",
        "pixels",
        "--write-clean",
        "clean",
        "--out",
        "out",
    ]
    assert main(command + ["--private"] * private) == 0
    assert "4 of 42 images are duplicates, in 2 clusters" in capsys.readouterr().out

    members, leaks = (rows(Path("out", name)) for name in ("duplicates.csv", "leaks.csv"))
    assert [(row["cluster"], row["index"], row["keep"]) for row in members] == [
        ("0", "0", "True"),
        ("0", "40", "False"),
        ("1", "1", "True"),
        ("1", "41", "False"),
    ]
    assert [(row["index"], row["source"]) for row in leaks] == [("10", "7")]
    assert sorted(path.name for path in Path("clean").iterdir()) == sorted(f"secret-{n}.png" for n in range(40))
    assert Image.open("set/secret-41.png").size == (32, 32)
    for path in Path("out").iterdir():
        assert ("secret" in path.read_text()) != private
    assert ("data:image" in Path("out/duplicates.html").read_text()) != private
