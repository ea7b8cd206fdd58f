import itertools
import json
import pickle
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset
from torchvision import datasets, transforms

import gpucopy
from gpucopy.embedding import preparing
from gpucopy.embedding.pipeline import embed_set
from gpucopy.errors import InputError
from gpucopy.sources import reader
from tests.images import as_pixels, encoded, scenes, write_folder, write_mnist, write_tar

IMAGES = scenes(37)
NCHW = torch.from_numpy(IMAGES).permute(0, 3, 1, 2).contiguous()


def embed(source, **options):
    return gpucopy.embed(source, "pixels", **options).cpu()


def write_zip(folder):
    with zipfile.ZipFile(folder / "set.zip", "w") as archive:
        archive.writestr("dataset.json", "{}")
        archive.writestr("__MACOSX/00000/._img0.png", "junk")
        for number in reversed(range(len(IMAGES))):
            archive.writestr(f"{number // 10:05}/img{number}.png", encoded(IMAGES[number]))
    return folder / "set.zip"


def write_tars(folder, suffix=".tar"):
    for shard, part in enumerate(np.array_split(np.arange(len(IMAGES)), 11)):
        files = {}
        for number in part:
            files |= {f"{number}.txt": b"caption", f"{number}.png": encoded(IMAGES[number])}
        write_tar(folder / f"shard-{shard}{suffix}", files)
    return folder


def write_parquet(folder):
    import pyarrow as pa
    from pyarrow import parquet

    for shard, part in enumerate(np.array_split(IMAGES, 2)):
        table = pa.table({"label": [0] * len(part), "img": [{"bytes": encoded(each), "path": None} for each in part]})
        parquet.write_table(table, folder / f"train-{shard}.parquet", row_group_size=7)
    return folder


def hugging_face():
    return pytest.importorskip("datasets").Dataset.from_dict({"image": list(map(Image.fromarray, IMAGES))})


def saved(save, name, *arrays, **named):
    return lambda folder: save(folder / name, *arrays, **named) or folder / name


class Listed(Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def reused_buffer():
    buffer = torch.empty_like(NCHW[:1])
    for image in NCHW:
        yield buffer.copy_(image)


FORMS = {
    "folder": lambda folder: write_folder(folder, IMAGES),
    "nested, non-ASCII, upper case": lambda folder: write_folder(folder, IMAGES, "été/猫 {0}/ü{0}.PNG"),
    "bmp": lambda folder: write_folder(folder, IMAGES, "{}.bmp"),
    "tiff": lambda folder: write_folder(folder, IMAGES, "{}.tif"),
    "pattern": lambda folder: f"{write_folder(folder, IMAGES, 'a/{}.png')}/**/*.png",
    "pattern that matches folders too": lambda folder: f"{write_folder(folder, IMAGES, 'a/b/{}.png')}/**",
    "tuples of PIL images": lambda _: (tuple(map(Image.fromarray, IMAGES[at : at + 5])) for at in range(0, 37, 5)),
    "lists of tensors": lambda _: (list(batch) for batch in NCHW.split(7)),
    "DataLoader with its own sampler": lambda _: DataLoader(NCHW, 4, sampler=itertools.cycle([3, 5])),
    "list of paths": lambda folder: sorted(write_folder(folder, IMAGES, "{:02}.png").iterdir()),
    "zip": write_zip,
    "tar shards": write_tars,
    "compressed tar shards": lambda folder: write_tars(folder, ".tar.gz"),
    "parquet": write_parquet,
    "npy": saved(np.save, "a.npy", IMAGES),
    "npy in Fortran order": saved(np.save, "a.npy", np.asfortranarray(IMAGES)),
    "npy of big-endian floats": saved(np.save, "a.npy", (NCHW.numpy() / 255).astype(">f4")),
    "npz with labels": saved(np.savez, "a.npz", IMAGES, np.arange(len(IMAGES))),
    "compressed npz": saved(np.savez_compressed, "a.npz", labels=np.eye(len(IMAGES)), pictures=IMAGES),
    "NHWC array": lambda _: IMAGES,
    "reversed view": lambda _: IMAGES[::-1].copy()[::-1],
    "int64 array": lambda _: IMAGES.astype(np.int64),
    "16-bit array": lambda _: IMAGES.astype(np.uint16) * 257,
    "opaque RGBA": lambda _: np.concatenate([IMAGES, np.full_like(IMAGES[..., :1], 255)], 3),
    "float tensor": lambda _: (NCHW / 255).requires_grad_(),
    "Dataset of tuples": lambda _: TensorDataset(NCHW, torch.arange(len(NCHW))),
    "Dataset of dicts": lambda _: Listed({"label": 1, "pixel_values": image / 255} for image in NCHW),
    "Dataset of PIL images": lambda _: Listed((Image.fromarray(image), 0) for image in IMAGES),
    "ImageFolder": lambda folder: datasets.ImageFolder(
        write_folder(folder, IMAGES, "a/{:02}.png"), transforms.ToTensor()
    ),
    "Hugging Face": lambda _: hugging_face(),
    "Hugging Face on disk": lambda folder: hugging_face().save_to_disk(folder) or folder,
    "shuffled DataLoader": lambda _: DataLoader(TensorDataset(NCHW), 8, shuffle=True, drop_last=True),
    "DataLoader with workers": lambda _: DataLoader(NCHW, 5, num_workers=1),
    "DataLoader of whole batches": lambda _: DataLoader(list(NCHW.split(9)), batch_size=None),
    "generator of batches": lambda _: ((batch, None) for batch in NCHW.split(10)),
    "generator with empty batches": lambda _: iter(NCHW.tensor_split([0, 9, 9])),
    "generator that reuses its buffer": lambda _: reused_buffer(),
    "list of PIL images": lambda _: list(map(Image.fromarray, IMAGES)),
    "list of arrays": lambda _: list(IMAGES),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_features(form, tmp_path, device):
    assert torch.equal(embed(FORMS[form](tmp_path), device=device), as_pixels(IMAGES))


def test_batches_are_the_same_whatever_the_form(tmp_path, monkeypatch):
    class BatchSize(nn.Module):
        def forward(self, images):
            return torch.full((len(images), 1), len(images))

    monkeypatch.setattr("gpucopy.embedding.pipeline.SHARD", 20)
    for form in "folder", "NHWC array", "generator of batches", "list of PIL images":
        sizes = gpucopy.embed(FORMS[form](tmp_path), BatchSize(), batch_size=8)[:, 0]
        assert sizes.tolist() == [8] * 16 + [4] * 4 + [8] * 16 + [1]


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("folder", "12.png"),
        ("zip", "set.zip/00001/img12.png"),
        ("tar shards", "shard-3.tar/12.png"),
        ("npy", "a.npy#12"),
    ],
)
def test_names_lead_back(form, name, tmp_path):
    assert embed_set(FORMS[form](tmp_path), "pixels", gpucopy.Settings()).name(12) == name


def test_a_subset_is_named_by_the_whole_data_set():
    assert embed_set(Subset(Subset(NCHW, [9, 3, 5]), [2, 1]), "pixels", gpucopy.Settings()).name(0) == "#5"


@pytest.mark.parametrize("form", ["folder", "zip", "tar shards"])
def test_decoding_in_processes(form, tmp_path, monkeypatch, device):
    monkeypatch.setattr("gpucopy.sources.workers.IMAGES_PER_PROCESS", 0)
    assert torch.equal(embed(FORMS[form](tmp_path), device=device), as_pixels(IMAGES))
    (write_folder(tmp_path / "broken", IMAGES) / "30.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"30\.png cannot be read"):
        embed(tmp_path / "broken", device=device)


def test_a_loader_of_mixed_sizes_one_at_a_time():
    assert len(embed(DataLoader(Listed(NCHW[n, :, n:] for n in range(9)), batch_size=1))) == 9


def test_a_samplers_subset_is_kept_and_its_generator_is_not_used():
    generator = torch.Generator().manual_seed(0)
    before, loader = generator.get_state(), DataLoader(NCHW, 2, sampler=SubsetRandomSampler([9, 3, 5], generator))
    assert torch.equal(embed(loader), as_pixels(IMAGES[[3, 5, 9]]))
    assert torch.equal(generator.get_state(), before)


def test_torchvision_data_set_by_name(tmp_path):
    write_mnist(tmp_path, grey := IMAGES[..., 0])
    assert torch.equal(embed(f"torchvision:MNIST:test:{tmp_path}"), embed(grey))


def test_hugging_face_data_set_by_name(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for split, images in ("train", IMAGES[:9]), ("test", IMAGES[9:14]):
        write_folder(tmp_path / "set" / split, images, "{:02}.png")
    assert torch.equal(embed(f"hf:{tmp_path / 'set'}:test"), as_pixels(IMAGES[9:14]))


@pytest.mark.parametrize("count", [33, 35, 36])
def test_a_last_batch_of_grey_images_is_not_one_colour_image(count):
    grey = NCHW[:count, 0]
    assert torch.equal(embed(DataLoader(TensorDataset(grey), 16)), embed(grey))
    assert torch.equal(embed(DataLoader(TensorDataset(grey, grey), 16)), embed(grey))
    with pytest.raises(InputError, match="four grey images or one with alpha"):
        embed(iter(grey.split(4)))


class Damaged(Listed):
    def __getitem__(self, index):
        if index == 20:
            raise OSError("image file is truncated")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_corrupt_image_is_named_or_skipped(workers):
    loader = DataLoader(Damaged(NCHW), 8, num_workers=workers)
    with pytest.raises(InputError, match="#20 cannot be read: image file is truncated"):
        embed(loader)
    with pytest.warns(match="#20"):
        assert torch.equal(embed(loader, skip_corrupt=True), as_pixels(np.delete(IMAGES, 20, 0)))


@pytest.mark.parametrize(
    ("names", "mixed"),
    [
        (["train/0", "test/0"], True),
        (["cifar-train-0", "cifar-validation-0"], True),
        (["test_run-train-0", "test_run-train-1"], False),
        (["latest-0", "constraint-1"], False),
    ],
)
def test_shards_of_several_splits_are_not_merged(names, mixed, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, IMAGES)
    if mixed:
        with pytest.raises(InputError, match="several splits"):
            embed(tmp_path)
    else:
        assert len(embed(tmp_path)) == 2 * len(IMAGES)


@pytest.mark.parametrize("form", ["folder", "Dataset"])
def test_a_small_first_image_does_not_let_large_ones_pile_up(form, tmp_path, monkeypatch):
    images, sizes, decode = [IMAGES[0], *scenes(30, side=256)], [], preparing.decode
    monkeypatch.setattr(reader, "JOB_PIXELS", 2**18)
    monkeypatch.setattr(preparing, "decode", lambda raws, *rest: sizes.append(len(raws)) or decode(raws, *rest))
    source = write_folder(tmp_path, images) if form == "folder" else Listed(map(Image.fromarray, images))
    features = embed(source)
    assert max(sizes) <= 4
    assert torch.equal(features, torch.cat([embed(image[None]) for image in images]))


def test_ordinary_files(tmp_path):
    colour, grey = Image.fromarray(IMAGES[0]), IMAGES[0, :, :, 0]
    palette, orientation = colour.quantize(), Image.Exif()
    orientation[0x0112] = 6
    Image.fromarray(grey).save(tmp_path / "0.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "1.png")
    Image.fromarray((grey.astype(np.uint16) * 257).astype(">u2")).save(tmp_path / "2.tiff")
    palette.save(tmp_path / "3.png")
    colour.convert("CMYK").save(tmp_path / "4.tif")
    colour.save(tmp_path / "5.WebP", lossless=True)
    colour.rotate(90).save(tmp_path / "6.png", exif=orientation)
    Image.new("RGBA", (50, 20), (9, 9, 9, 0)).save(tmp_path / "7.png")
    colour.convert("CMYK").save(tmp_path / "8.JPG", quality=100)
    write_folder(tmp_path / ".ipynb_checkpoints", IMAGES[:1])
    (tmp_path / "loop").symlink_to(tmp_path)
    np.save(tmp_path / "labels.npy", np.arange(9))
    for stray in ".DS_Store", "._0.png", "notes.txt", "dataset.json":
        (tmp_path / stray).write_text("stray")
    expected = [np.stack([grey] * 3, 2)] * 3 + [palette.convert("RGB"), *[colour] * 3, np.full_like(IMAGES[0], 255)]
    features = embed(tmp_path)
    assert torch.equal(features[:-1], as_pixels([np.asarray(each) for each in expected]))
    assert (features[-1] - features[4]).abs().max() < 0.02


def test_value_range_resize_and_crop():
    assert torch.equal(embed(NCHW / 127.5 - 1, value_range=(-1, 1)), as_pixels(IMAGES))
    assert torch.equal(embed(np.pad(IMAGES, [(0, 0), (5, 5), (0, 0), (0, 0)]), resize=32, crop=32), as_pixels(IMAGES))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (NCHW / 127.5 - 1, {}, r"from -1 to 1, outside value_range \(0, 1\)"),
        (NCHW.float(), {}, "outside value_range"),
        (NCHW / 255, {"value_range": (-1, 1)}, "contradicts value_range"),
        (NCHW / 255, {"value_range": (0, 255)}, "contradicts value_range"),
        ([NCHW / 255, NCHW * torch.nan], {}, "NaN or infinite pixel"),
        (NCHW[:, :2], {}, r"shape \(37, 2, 32, 32\)"),
        (IMAGES[0], {}, "single image"),
        (IMAGES[:0], {}, "holds no images"),
        (list(NCHW[:, 0] / 255), {}, "a grey image or a batch of features"),
        ([list(NCHW[:2])] * 3, {}, "two images or an image and its mask"),
        (iter([]), {}, "yields nothing"),
        (5, {}, "must be a path"),
        ("no/such/folder", {}, "no file or folder"),
        (IMAGES, {"crop": 40}, "larger than an image"),
        (IMAGES, {"value_range": (1, 0)}, "low < high"),
        (IMAGES, {"batchsize": 3}, "Did you mean 'batch_size'"),
    ],
)
def test_mistakes_are_named(source, options, message):
    with pytest.raises(InputError, match=message):
        embed(source, **options)


def test_corrupt_images_are_named_or_counted(tmp_path):
    write_folder(tmp_path, IMAGES)
    (tmp_path / "20.png").write_bytes(encoded(IMAGES[20])[:300])
    (tmp_path / "21.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"20\.png cannot be read"):
        embed(tmp_path)
    with pytest.warns(UserWarning, match=r"2 corrupt images have no row, among them 20\.png"):
        assert len(embed(tmp_path, skip_corrupt=True, cache=False)) == 35
    for _ in "computed", "cached":
        report = gpucopy.evaluate(tmp_path, train=scenes(100), backbone="pixels", skip_corrupt=True)
        assert list(report.skipped["generated"]) == ["20.png", "21.png"]
        assert "2 skipped" in str(report)
    report = gpucopy.evaluate(tmp_path, train=IMAGES, backbone="pixels", skip_corrupt=True)
    assert all(pair.name == f"{pair.index}.png" == f"{pair.source}.png" for pair in report.closest)


def test_damaged_and_ambiguous_containers(tmp_path):
    archive = write_tars(tmp_path) / "shard-0.tar"
    with tarfile.open(archive) as whole:
        cut = whole.getmembers()[4].offset
    archive.write_bytes(archive.read_bytes()[:cut])
    np.savez(tmp_path / "two.npz", a=IMAGES, b=IMAGES)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(IMAGES))
    np.savez(write_folder(tmp_path / "both", IMAGES[:1]) / "samples.npz", IMAGES)
    cases = {
        "shard-0.tar": "cut short",
        "two.npz": "one array",
        "objects.npy": "never loaded",
        "both": "both image files",
    }
    for name, message in (cases | {"pickle.npz": "could not be read"}).items():
        with pytest.raises(InputError, match=message):
            embed(tmp_path / name)


def test_absurd_headers_are_refused_under_a_memory_cap(tmp_path):
    png = bytearray(encoded(IMAGES[0]))
    png[16:24] = struct.pack(">2I", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "huge.png").write_bytes(png)
    with (tmp_path / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (10**9, 64, 64, 3)}
        )
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.write(tmp_path / "huge.npy", "arr_0.npy")
    program = """
import itertools
import json, resource, sys
from gpucopy import GpucopyError, embed
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29,) * 2)
for path in sys.argv[1:]:
    try:
        embed(path, "pixels", device="cpu")
    except GpucopyError as error:
        print(json.dumps(str(error)))
"""
    paths = [tmp_path / f"huge.{suffix}" for suffix in ("png", "npy", "npz")]
    output = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True, check=True).stdout
    messages = list(map(json.loads, output.splitlines()))
    assert ["3600000000 pixels" in messages[0], *("too short" in each for each in messages[1:])] == [True] * 3
