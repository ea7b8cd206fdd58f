import json
import zipfile

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from gpucopy.errors import InputError
from gpucopy.sources.label_files import read_entries
from gpucopy.sources.labels import NoLabelsError, image_captions, image_labels
from gpucopy.sources.opening import open_source
from tests.images import scenes

NAMES = ["cat/2.png", "cat/10.png", "dog/2.png"]
CAPTIONS = ["a cat, sitting", 'a "café" cat', "=1+1"]


@pytest.fixture
def folder(tmp_path):
    for name, image in zip(NAMES, scenes(3, 8), strict=True):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "images" / name)
    return tmp_path / "images"


def labels(given, origin="auto"):
    return image_labels(open_source(given, "generated"), origin)


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", '\ufeffa cat, sitting\r\na "café" cat \r\n=1+1\r\n\r\n'),
        ("p.csv", 'id,Prompt\n1,"a cat, sitting"\n2,"a ""café"" cat"\n,\n3,=1+1'),
        ("p.csv", '\ufeffcaption;seed\r\na cat, sitting;1\r\n"a ""café"" cat";2\r\n=1+1;3\r\n'),
        ("p.csv", 'prompt\na cat,\xa0sitting\n"a ""café"" cat"\n=1+1\n'),
        ("p.tsv", 'text\na cat, sitting\na "café" cat\n=1+1\n'),
        ("p.jsonl", jsonl({"label": 1, "text": [caption, "another"]} for caption in CAPTIONS)),
        ("p.jsonl", jsonl(CAPTIONS)),
    ],
)
def test_every_format_gives_the_same_labels_by_line(name, text, folder, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert labels(folder, tmp_path / name) == CAPTIONS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "file_name,seed\n0.png,1\n", "needs a column named"),
        ("p.txt", "\n", "holds no prompts"),
        ("p.csv", "a cat\na dog\n", "needs a column named"),
        ("p.csv", "id,prompt\n1,a cat, sitting\n", "line 2 .* double quotes"),
        ("p.csv", 'prompt\n"a cat\na dog\n', "not valid CSV"),
        ("p.jsonl", '{"text": "a"}\n{"txt": "b"}\n', "line 2 .* no 'text'"),
        ("p.jsonl", '{"text": "a"\n', "line 1 .* JSON"),
        ("p.json", '["a"]', "must be a .txt"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_entries(tmp_path / name)


@pytest.mark.parametrize("prefix", ["", "./", "images/", "../images/"])
def test_matched_by_name_whatever_the_order(prefix, folder, tmp_path):
    records = [{"file_name": prefix + name, "text": text} for name, text in zip(NAMES, CAPTIONS, strict=True)]
    (file := folder / "mine.jsonl").write_text(jsonl(records[::-1]))
    assert labels(folder, file) == labels(f"{folder}/*/*.png", file) == CAPTIONS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label\na\nb\n", "2 labels for 3 images"),
        ("file_name,label\ncat/2.png,a\ndog/2.png,b\n", "no label for .*10.png"),
        ("file_name,label\n2.png,a\n10.png,b\n", "could be"),
        ("file_name,label\n10.png,a\n10.png,b\n", "two different labels"),
    ],
)
def test_a_mismatch_is_an_error(text, message, folder, tmp_path):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        labels(folder, tmp_path / "labels.csv")


def test_folders_then_captions_then_metadata(folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for name in NAMES:
            archive.write(folder / name, f"images/{name}")
    assert labels(folder) == labels(tmp_path / "images.zip") == ["cat", "cat", "dog"]
    with pytest.raises(NoLabelsError):
        image_captions(open_source(folder, "train"))
    with pytest.raises(NoLabelsError):
        labels(folder / "cat")

    for name, caption in zip(NAMES, CAPTIONS, strict=True):
        (folder / name).with_suffix(".txt").write_text(caption + "\n", "utf-8")
    assert labels(folder) == CAPTIONS
    assert labels(folder, "folders") == ["cat", "cat", "dog"]
    (folder / "dog/2.txt").unlink()
    with pytest.raises(InputError, match="1 of 3 images have no caption"):
        labels(folder)

    (folder / "cat/metadata.csv").write_text("file_name,text\n10.png,b\n2.png,a\n")
    (folder / "dog/metadata.jsonl").write_text(jsonl([{"file_name": "2.png", "text": "c"}]))
    assert labels(folder) == ["a", "b", "c"]


def test_datasets(folder):
    assert labels(Subset(ImageFolder(folder), [2, 0])) == ["dog", "cat"]
    pairs = TensorDataset(torch.rand(3, 3, 8, 8), torch.tensor([7, 8, 9]))
    assert labels(DataLoader(pairs, 2, shuffle=True)) == ["7", "8", "9"]
    assert labels(DataLoader(pairs, 2, sampler=[2, 1])) == ["8", "9"]


def test_hugging_face_class_names(folder):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    rows = datasets.Dataset.from_dict({"image": [str(folder / name) for name in NAMES], "label": [0, 0, 1]}, features)
    assert labels(rows.select([2, 0])) == ["dog", "cat"]
