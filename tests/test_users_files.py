"""Files as users have them give the right answer, or a message that names the cause."""

import io
import json
import os
import tarfile
import zipfile

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import gpucopy
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.pipeline import embed_set
from gpucopy.errors import InputError
from gpucopy.evaluation.roles import check_distinct
from gpucopy.sources import opening
from gpucopy.sources.named import torchvision_options
from gpucopy.sources.source import Container
from tests.images import as_pixels, cut_outs, encoded, scenes, write_folder, write_tar

IMAGES = scenes(12)


def embed(source, **options):
    return gpucopy.embed(source, "pixels", **options).cpu()


def embedded(source, backbone="pixels", **options):
    return embed_set(source, backbone, gpucopy.Settings(**options))


def on_ground(image, colour):
    ground = Image.new("RGBA", image.shape[1::-1], colour)
    return np.asarray(Image.alpha_composite(ground, Image.fromarray(image)).convert("RGB"))


@pytest.mark.parametrize("form", ["files", "array"])
def test_a_transparent_image_is_kept_as_each_trainer_sees_it(form, tmp_path):
    images = cut_outs(6)
    images[2, ..., 3] = 255
    found = embedded(write_folder(tmp_path, images) if form == "files" else images)
    searched, owners = found.with_variants()
    assert len(found) == 6
    assert owners.tolist() == [0, 1, 2, 3, 4, 5, 0, 0, 1, 1, 3, 3, 4, 4, 5, 5]
    expected = [on_ground(image, "white") for image in images]
    expected += [each for image in images[[0, 1, 3, 4, 5]] for each in (on_ground(image, "black"), image[..., :3])]
    assert (searched.features.cpu() - as_pixels(expected)).abs().max() < 1.01 / 255
    assert searched.name(10) == found.name(3)


def test_variants_survive_the_cache_a_file_and_skipped_images(tmp_path):
    folder = write_folder(tmp_path / "images", cut_outs(4, side=64))
    (folder / "1.png").write_bytes(b"")
    network = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    first, cached = (embedded(folder, network, skip_corrupt=True) for _ in range(2))
    cached.save(tmp_path / "set.safetensors")
    searched, owners = Embedded.load(tmp_path / "set.safetensors").with_variants()
    assert [searched.position(row) for row in range(len(searched))] == [0, 2, 3, 0, 0, 2, 2, 3, 3]
    assert owners.tolist() == [0, 1, 2, 0, 0, 1, 1, 2, 2]
    for name, tensor in first.with_variants()[0].tensors().items():
        assert len(tensor) == 9 and torch.equal(tensor.cpu(), searched.tensors()[name])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_is_kept_upright_and_as_it_is_stored(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(IMAGES[0]).save(tmp_path / "0.jpg", exif=exif)
    stored = np.asarray(Image.open(tmp_path / "0.jpg"))
    turned = stored if orientation <= 4 else stored.swapaxes(0, 1)
    upright = [turned, turned[:, ::-1], turned[::-1, ::-1], turned[::-1]][(orientation - 1) % 4]
    expected = [upright] if orientation == 1 else [upright, stored]
    assert torch.equal(embedded(tmp_path).with_variants()[0].features.cpu(), as_pixels(expected))


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"progressive": True}, {"keep_rgb": True}])
def test_jpegs_give_pillows_pixels_and_a_cut_one_is_named(options, tmp_path):
    Image.fromarray(scenes(1, 90)[0, :, :75]).save(tmp_path / "0.jpg", **options)
    assert torch.equal(embed(tmp_path), embed([Image.open(tmp_path / "0.jpg")]))
    (tmp_path / "0.jpg").write_bytes((tmp_path / "0.jpg").read_bytes()[:-200])
    with pytest.raises(InputError, match=r"0\.jpg cannot be read"):
        embed(tmp_path)


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("form", ["png", "tif", "colour png", "colour tif", "colour planar tif", "array"])
def test_scans_keep_their_contrast_and_are_scaled_alike(bits, form, tmp_path, monkeypatch):
    monkeypatch.setattr("gpucopy.embedding.pipeline.SHARD", 4)
    images = IMAGES.copy() if "colour" in form else IMAGES[..., 0].copy()
    images[:9] //= 20  # the first shards look like a set of fewer bits
    scans = (images / 255 * (2**bits - 1)).round().astype(np.uint16)
    for number, scan in enumerate(scans):
        if "planar" in form:
            content = imagecodecs.tiff_encode(
                scan.transpose(2, 0, 1).copy(), photometric="rgb", planarconfig="separate"
            )
        else:
            content = imagecodecs.png_encode(scan) if "png" in form else imagecodecs.tiff_encode(scan)
        (tmp_path / f"{number}.{form[-3:]}").write_bytes(content)
    for _ in "computed", "cached":
        assert torch.equal(embed(scans if form == "array" else tmp_path), embed(images))


def test_a_stream_of_scans_that_grow_brighter_asks_for_their_range():
    scans = IMAGES[:, None, :, :, 0].astype(np.uint16) * 16
    scans[0] //= 16
    with pytest.raises(InputError, match=r"value_range=\(0, 4095\)"):
        embed(iter(scans))
    assert torch.equal(embed(iter(scans), value_range=(0, 4080))[1:], embed(IMAGES[1:, :, :, 0]))


def write_img2dataset(folder, as_files):
    import pyarrow.parquet

    for shard, part in enumerate(np.split(IMAGES, 3)):
        files = {}
        for number, image in enumerate(part):
            key = f"{shard:05}{number:04}"
            files |= {f"{key}.png": encoded(image), f"{key}.seg.png": encoded(image // 99), f"{key}.txt": b"a cat"}
        if as_files:
            (folder / f"{shard:05}").mkdir()
            for name, content in files.items():
                (folder / f"{shard:05}" / name).write_bytes(content)
        else:
            write_tar(folder / f"{shard:05}.tar", files)
        pyarrow.parquet.write_table(pyarrow.table({"url": ["u"] * 4}), folder / f"{shard:05}.parquet")
        (folder / f"{shard:05}_stats.json").write_text("{}")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("as_files", "pattern"),
    [(False, ""), (False, "*"), (False, "{00000..00002}.tar"), (False, "0000{0,1,2}.t*"), (True, ""), (True, "*/*")],
)
def test_img2dataset_and_webdataset(as_files, pattern, tmp_path):
    write_img2dataset(tmp_path, as_files)
    assert torch.equal(embed(f"{tmp_path}/{pattern}"), as_pixels(IMAGES))


def test_a_missing_shard_is_named_and_dotted_names_are_not_masks(tmp_path):
    names = ["a.png", "a.2.png", "b.mask.png"]
    write_tar(tmp_path / "0.tar", {name: encoded(IMAGES[0]) for name in names})
    assert len(embed(tmp_path / "0.tar")) == 3
    with pytest.raises(InputError, match=r"no file or folder .*1\.tar"):
        embed(f"{tmp_path}/{{0..9}}.tar")
    with pytest.raises(InputError, match="2,000,000 paths"):
        embed(f"{tmp_path}/{{1..2000}}/{{1..1000}}.tar")


def test_links_in_a_tar(tmp_path):
    write_tar(tmp_path / "0.tar", {"a/0.png": encoded(IMAGES[0])})
    links = ("b/1.png", tarfile.LNKTYPE, "a/0.png"), ("b/2.png", tarfile.SYMTYPE, "1.png")
    with tarfile.open(tmp_path / "0.tar", "a") as archive:
        for name, kind, target in (*links, ("3.png", tarfile.SYMTYPE, "3.png")):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
    with pytest.warns(match=r"1 corrupt .*3\.png"):
        assert torch.equal(embed(tmp_path, skip_corrupt=True), as_pixels(IMAGES[[0, 0, 0]]))


def test_hugging_face_configs_slices_and_saved_splits(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name, images in ("a", IMAGES[:4]), ("b", IMAGES[4:]):
        write_folder(tmp_path / "set" / name, images)
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in "ab")
    (tmp_path / "set" / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert torch.equal(embed(f"hf:{tmp_path / 'set'}:b:train[2:5]"), as_pixels(IMAGES[6:9]))

    split = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, IMAGES))})
    datasets.DatasetDict(train=split).save_to_disk(tmp_path / "one")
    assert torch.equal(embed(tmp_path / "one"), as_pixels(IMAGES))
    (both := datasets.DatasetDict(train=split, test=split)).save_to_disk(tmp_path / "two")
    for given in tmp_path / "two", both:
        with pytest.raises(InputError, match="train, test"):
            embed(given)
    normalised = split.with_transform(lambda rows: rows | {"pixel_values": [-torch.ones(3, 8, 8)] * len(rows["image"])})
    assert torch.equal(embed(normalised), as_pixels(IMAGES))


def test_a_metadata_file_names_its_images(tmp_path):
    write_folder(tmp_path, IMAGES, "é/{}.png")
    rows = [json.dumps({"file_name": f"é/{number}.png", "text": "a cat"}) for number in (7, 2)]
    (tmp_path / "metadata.jsonl").write_text("\n".join(rows))
    assert torch.equal(embed(tmp_path / "metadata.jsonl"), as_pixels(IMAGES[[7, 2]]))
    assert torch.equal(embed(tmp_path), as_pixels(IMAGES))


@pytest.mark.parametrize(
    ("name", "split", "expected"),
    [
        ("LSUN", "bedroom_train", {"classes": ["bedroom_train"]}),
        ("Omniglot", "test", {"background": False, "download": True}),
        ("EMNIST", "letters-test", {"split": "letters", "train": False, "download": True}),
        ("SVHN", "extra", {"split": "extra", "download": True}),
        ("ImageNet", "val", {"split": "val"}),
        *[(name, "all", {"download": True}) for name in ("Caltech101", "Caltech256", "EuroSAT", "SUN397")],
    ],
)
def test_torchvisions_ways_to_name_a_split(name, split, expected):
    from torchvision import datasets

    assert torchvision_options(getattr(datasets, name), split) == expected


def test_a_torchvision_data_set_without_splits(tmp_path):
    write_folder(tmp_path / "eurosat" / "2750" / "Forest", IMAGES, "{:02}.png")
    assert torch.equal(embed(f"torchvision:EuroSAT:all:{tmp_path}"), as_pixels(IMAGES))
    with pytest.raises(InputError, match="no splits"):
        embed(f"torchvision:EuroSAT:train:{tmp_path}")


@pytest.mark.parametrize("names", [("mu", "sigma"), ("mean", "cov"), ("m", "s"), None])
def test_statistics_are_not_features(names, tmp_path):
    features = np.random.default_rng(0).normal(size=(64, 64))
    mean, covariance = features.mean(0), np.cov(features.T)
    if names:
        np.savez(path := tmp_path / "stats.npz", **{names[0]: mean, names[1]: covariance})
    else:
        np.save(path := tmp_path / "stats.npy", covariance)
    with pytest.raises(InputError, match="holds statistics"):
        embed(path)
    np.savez(tmp_path / "both.npz", feats=features, mean=mean, cov=covariance)
    assert np.array_equal(embed(tmp_path / "both.npz"), features)


@pytest.mark.parametrize(
    "heldout",
    [
        "data/a",
        "data/a/",
        "~/data/a/*.png",
        "./data/b/../a/{3..4}.png",
        "data/**/3.png",
        ["data/b/0.png", "data/a/3.png"],
        "folder-link",
        "links",
        "data",
    ],
)
def test_roles_that_share_paths_are_refused(heldout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "ab":
        write_folder(tmp_path / "data" / name, IMAGES[:5])
    (tmp_path / "folder-link").symlink_to("data/a")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "x.png").symlink_to(tmp_path / "data/a/3.png")
    for given in heldout, opening.open_source(heldout, "heldout"):
        with pytest.raises(InputError, match=r"train and heldout (overlap|are the same data)"):
            check_distinct(generated=IMAGES, train=tmp_path / "data/a", heldout=given)
    check_distinct(train="data/a", heldout="data/b/*", generated=None)  # equal content is a leak, not a mistake


def test_images_with_another_suffix_are_read_or_named(tmp_path):
    folder = write_folder(tmp_path / "images", IMAGES[:1])
    for name, image in ("1", IMAGES[1]), ("2.png_large", IMAGES[2]):
        (folder / name).write_bytes(encoded(image))
    (folder / "model.bin").write_bytes(bytes(500))
    np.savez(folder / "0_0032x0032_sd.npz", latents=np.zeros((4, 4, 4)), original_size=[32, 32])  # kohya's cache
    files = {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    for source in folder, f"{folder}/[12]*", tmp_path / "images.zip", write_tar(tmp_path / "images.tgz", files):
        assert torch.equal(embed(source)[-2:], as_pixels(IMAGES[1:3]))
    (folder / "IM0001").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(InputError, match="IM0001 cannot be read"):
        embed(folder)


@pytest.mark.parametrize("pattern", ["", "**/*.png", "*/*.png"])
def test_dangling_links_and_unreadable_folders_are_named(pattern, tmp_path, monkeypatch):
    write_folder(tmp_path / "cats", IMAGES[:2])
    for name in "dogs", "cats/9.png":
        (tmp_path / name).symlink_to(tmp_path.parent / "unmounted")
        with pytest.raises(InputError, match=f"{name} .*cannot be read"):
            embed(f"{tmp_path}/{pattern}")
        (tmp_path / name).unlink()

    def scandir(path, original=os.scandir):  # root could read it despite its permissions
        if str(path).rstrip("/").endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return original(path)

    write_folder(tmp_path / "locked", IMAGES[:2])
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(InputError, match=r"locked/? may hold images, but cannot be read: Permission denied"):
        embed(f"{tmp_path}/{pattern}")


def test_hidden_folders_and_damaged_archives_are_mentioned(tmp_path):
    write_folder(tmp_path, IMAGES[:2])
    write_folder(tmp_path / ".old", IMAGES[:1])
    (tmp_path / "more.zip").write_bytes(b"PK")
    with pytest.warns(match=r"hidden folders, such as \.old/0\.png"), pytest.warns(match=r"more\.zip is left out"):
        assert len(embed(tmp_path)) == 2
    (tmp_path / "more.zip").unlink()
    (tmp_path / "linked").symlink_to(".old")
    assert len(embed(tmp_path)) == 3


def test_a_new_kind_of_source_is_one_class_and_one_row(tmp_path, monkeypatch):
    class Lines(Container):
        def __init__(self, path, label):
            super().__init__(path, label)
            self.lines = path.read_text().split()
            self.count = len(self.lines)

        def fetch(self, span):
            return [Image.open(io.BytesIO(bytes.fromhex(self.lines[index]))) for index in span]

    monkeypatch.setitem(opening.CONTAINERS, ".hex", Lines)
    for number, part in enumerate(np.split(IMAGES, 2)):
        (tmp_path / f"{number}.hex").write_text("\n".join(encoded(image).hex() for image in part))
    assert torch.equal(embed(tmp_path), as_pixels(IMAGES))
