import csv
import json
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from gpucopy.errors import InputError
from gpucopy.sources.export import Export
from tests.images import encoded, scenes, write_folder, write_tar

IMAGES = scenes(6)
KEPT = [0, 1, 3, 5]
FILES = {
    name: content
    for number, image in enumerate(IMAGES)
    for name, content in {
        f"{'ab'[number // 3]}/{number}.jpg": encoded(image, "JPEG"),
        f"{'ab'[number // 3]}/{number}.seg.png": encoded(image // 99),
        f"{'ab'[number // 3]}/{number}.txt": f"caption {number}".encode(),
    }.items()
}
KEPT_FILES = {name: content for name, content in FILES.items() if int(name[2]) in KEPT}


def contents(path):
    if path.is_dir():
        return {file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()}
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


@pytest.fixture
def inputs(tmp_path):
    root = tmp_path / "inputs"
    for name, content in FILES.items():
        (root / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "folder" / name).write_bytes(content)
    with zipfile.ZipFile(root / "set.zip", "w") as archive:
        for name, content in FILES.items():
            archive.writestr(name, content)
    write_tar(root / "set.tar.gz", FILES)
    for shard in "ab":
        write_tar(root / "shards" / f"{shard}.tar", {n[2:]: content for n, content in FILES.items() if n[0] == shard})
    return root


@pytest.mark.parametrize("destination", ["clean", "clean.zip", "clean.tar", "new/clean.tar.gz"])
@pytest.mark.parametrize("source", ["folder", "folder/*", "folder/*/*.jpg", "set.zip", "set.tar.gz", "shards"])
def test_files_are_written_byte_for_byte_with_their_side_files(source, destination, inputs, tmp_path):
    before = contents(inputs)
    written = Export(f"{inputs}/{source}", tmp_path / destination).write(reversed(KEPT))
    assert contents(written) == KEPT_FILES
    assert contents(inputs) == before
    assert not list(tmp_path.rglob("*.draft"))


def test_metadata_keeps_the_rows_of_the_written_images(tmp_path):
    folder = write_folder(tmp_path / "images", IMAGES, "sub/{}.png")
    rows = [{"file_name": f"sub/{number}.png", "text": f'"é", {number}'} for number in range(6)]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "sub" / "metadata.csv").write_text("file_name,label\n" + "".join(f"{n}.png,{n}\n" for n in range(6)))
    written = contents(Export(folder, tmp_path / "clean").write(KEPT))
    assert list(map(json.loads, written["metadata.jsonl"].splitlines())) == [rows[number] for number in KEPT]
    assert [int(row["label"]) for row in csv.DictReader(written["sub/metadata.csv"].decode().splitlines())] == KEPT


@pytest.mark.parametrize(
    "array", [IMAGES, (IMAGES.transpose(0, 3, 1, 2) / 255).astype(">f2"), IMAGES[..., 0].T.copy().T]
)
def test_arrays_keep_their_type_and_layout(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", array, np.arange(6), prompts=np.array(list("abcdef")), mu=np.zeros(9))
    results = [
        np.load(Export(tmp_path / "a.npy", tmp_path / "b.npy").write(KEPT)),
        np.load(Export(tmp_path / "a.npy", tmp_path / "folder").write(KEPT) / "a.npy"),
        np.load(Export(array, tmp_path / "c.npy").write(KEPT)),
    ]
    with np.load(Export(tmp_path / "a.npz", tmp_path / "b.npz").write(KEPT)) as archive:
        assert list(archive) == ["prompts", "arr_0", "arr_1"]
        assert (archive["arr_1"].tolist(), "".join(archive["prompts"])) == (KEPT, "abdf")
        results.append(archive["arr_0"])
    assert all(result.dtype == array.dtype and np.array_equal(result, array[KEPT]) for result in results)
    assert np.load(Export(tmp_path / "a.npy", tmp_path / "none.npy").write([])).shape == (0, *array.shape[1:])


def test_parquet_keeps_every_column(tmp_path):
    import pyarrow.parquet

    table = pyarrow.table({"image": list(map(encoded, IMAGES)), "text": list("abcdef")})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    written = Export(tmp_path / "a.parquet", tmp_path / "b.parquet").write(KEPT)
    assert pyarrow.parquet.read_table(written).equals(table.take(KEPT))


def test_a_datasets_pictures_are_written_without_loss(tmp_path):
    dataset = torch.utils.data.Subset([(Image.fromarray(image), 0) for image in IMAGES], range(6))
    written = Export(dataset, tmp_path / "clean").write(KEPT)
    assert np.array_equal([Image.open(written / f"{number}.png") for number in KEPT], IMAGES[KEPT])


def test_mistakes_are_refused_before_any_work(inputs, tmp_path):
    (tmp_path / "link").symlink_to(inputs / "folder")
    cases = [
        ("exists already", inputs / "set.zip", inputs / "folder"),
        ("inside the input", inputs / "folder", inputs / "folder/new/clean"),
        ("inside the input", inputs / "set.zip", tmp_path / "link/clean.zip"),
        ("not a writable folder", inputs / "folder", inputs / "set.zip/clean"),
        ("only once", iter(IMAGES), tmp_path / "clean"),
        ("cannot be written as clean.npz", inputs / "folder", tmp_path / "clean.npz"),
        ("holds features", "features.safetensors", tmp_path / "clean"),
    ]
    for message, source, destination in cases:
        with pytest.raises(InputError, match=message):
            Export(source, destination, inputs=[inputs / "folder", None])


def test_a_failure_leaves_nothing_behind(inputs, tmp_path):
    export = Export(inputs / "folder", tmp_path / "clean")
    (inputs / "folder/b/5.jpg").unlink()
    with pytest.raises(FileNotFoundError):
        export.write(KEPT)
    assert list(tmp_path.iterdir()) == [inputs]


def test_names_in_an_archive_stay_inside_the_destination(tmp_path):
    write_tar(tmp_path / "a.tar", {"../0.png": encoded(IMAGES[0]), f"{tmp_path}/1.png": encoded(IMAGES[1])})
    written = Export(tmp_path / "a.tar", tmp_path / "clean").write([0, 1])
    assert len(contents(written)) == 2
    assert len(contents(tmp_path)) == 3
