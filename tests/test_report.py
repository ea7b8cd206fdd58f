"""What a user does with a finding: list the samples, rank the groups, filter a release, and share the page."""

import base64
import csv
import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import gpucopy
from benchmarks import cases
from gpucopy.bench.planting import distort
from gpucopy.cli import main
from gpucopy.errors import InputError
from tests.images import scenes, write_folder
from tests.test_verification import PHOTOS

TRAIN, HELDOUT, GENERATED = np.split(scenes(600), [200, 300])
LABELS = np.arange(300) // 50
COPIED = [*range(40), *range(50, 60), *range(100, 103), 150]
GENERATED[COPIED] = TRAIN[: len(COPIED)]


def evaluate(generated=GENERATED, **changes):
    return gpucopy.evaluate(generated, **{"train": TRAIN, "backbone": "pixels"} | changes)


def rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("labels", [LABELS, torch.from_numpy(LABELS), list(map(str, LABELS))])
def test_samples_and_groups(labels, tmp_path):
    report = evaluate(groups=labels)
    assert [sample.index for sample in report.samples] == list(range(300))
    flagged = {(sample.index, sample.source, sample.score) for sample in report.samples if sample.is_copy}
    assert flagged == {(copy.index, copy.source, copy.score) for copy in report.copies}
    assert sorted(index for index, _, _ in flagged) == COPIED
    assert [(str(label), group.copies, group.samples) for label, group in report.groups.items()] == [
        (str(label), copies, 50) for label, copies in enumerate([40, 10, 3, 1, 0, 0])
    ]
    second = report.groups[report.samples[50].group]
    assert second.interval[0] < second.rate == 0.2 < second.interval[1]

    report.save(tmp_path)
    assert gpucopy.Report.load(tmp_path) == report
    assert [int(row["index"]) for row in rows(tmp_path / "samples.csv") if row["is_copy"] == "True"] == COPIED


def test_labels_keep_their_places_past_a_corrupt_image(tmp_path):
    write_folder(tmp_path, GENERATED[38:42])
    (tmp_path / "0.png").write_bytes(b"broken")
    report = evaluate(tmp_path, groups=list("abcd"), skip_corrupt=True)
    assert [(each.index, each.group, each.is_copy) for each in report.samples] == [
        (1, "b", True),
        (2, "c", False),
        (3, "d", False),
    ]
    with pytest.raises(InputError, match="groups has 3 labels, but there are 4 samples"):
        evaluate(iter([GENERATED[:4]]), groups=[1, 2, 3])


def test_images_at_risk_are_ranked_with_their_copies_and_duplicates():
    train = np.concatenate([TRAIN, distort(TRAIN[[5, 5, 9, 9, 9]], "jpeg 80", np.random.default_rng(0))])
    report = evaluate(np.concatenate([train[[5, 200, 7]], GENERATED[200:]]), train=train)
    ranked = [(image.source, sorted(image.copies), image.duplicates) for image in report.at_risk]
    assert ranked == [(5, [0, 1], (200, 201)), (7, [2], ()), (9, [], (202, 203, 204))]


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("secret-train"), [*TRAIN, TRAIN[0]], "secret-{}.png")
    write_folder(Path("secret-test"), [*HELDOUT, TRAIN[1]], "secret-{}.png")
    Path("secret-train/secret-broken.png").write_bytes(b"broken")
    for label in range(4):
        write_folder(Path("samples", f"secret-class-{label}"), GENERATED[label == LABELS], "secret-{}.png")
    roles = ["--train", "secret-train", "--heldout", "secret-test", "--generated", "samples"]
    return ["evaluate", *roles, "--backbone", "pixels", "--skip-corrupt", "--groups", "folders"]


def test_one_command_filters_a_release_and_ranks_its_classes(folders, capsys):
    before = {path.relative_to("samples"): path.read_bytes() for path in Path("samples").rglob("*.png")}
    assert main([*folders, "--write-clean", "release", "--out", "out"]) == 0
    assert "'secret-class-1': 10 of 50" in capsys.readouterr().out
    after = {path.relative_to("release"): path.read_bytes() for path in Path("release").rglob("*.png")}
    copies = {Path(row["name"]) for row in rows("out/copies.csv")}
    assert len(copies) == len(COPIED)
    assert after == {name: content for name, content in before.items() if name not in copies}
    assert len(list(Path("samples").rglob("*.png"))) == 200
    assert "gpucopy evaluate --train secret-train" in Path("out/report.html").read_text()


def test_a_meaningless_check_exits_with_2_and_writes_no_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, images in ("train", TRAIN), ("test", HELDOUT), ("samples", GENERATED):
        np.save(name, images)
    swapped = [
        "evaluate",
        "--train",
        "test.npy",
        "--heldout",
        "train.npy",
        "--generated",
        "samples.npy",
        "--config=fast",
    ]
    assert [main(swapped + more) for more in ([], ["--fail-above=1"], ["--write-clean=release.npy"])] == [0, 2, 2]
    assert not Path("release.npy").exists()


def test_a_private_report_names_and_shows_no_image(folders, capsys):
    assert main([*folders, "--private", "--out", "command"]) == 0
    assert "secret" not in capsys.readouterr().out
    options = {"heldout": "secret-test", "groups": "folders", "skip_corrupt": True}
    report = evaluate("samples", train="secret-train", **options)
    report.save("python")
    assert all("secret" in path.read_text() for path in Path("python").iterdir())
    report.save("python", private=True)

    for path in [*Path("command").iterdir(), *Path("python").iterdir()]:
        text = path.read_text()
        assert "secret" not in text
        for kind, content in re.findall(r"data:([\w/+]+);base64,([\w+/=]+)", text):
            assert kind == "image/svg+xml"  # a plot, which holds no picture
            assert not re.search(rb"<image|secret", base64.b64decode(content))
    stored = json.loads(Path("python/report.json").read_text())
    assert (len(stored["copies"]), stored["groups"][0]["copies"]) == (len(COPIED), 40)


PROMPTS = ["<script>document.title='run'</script>", "=1+1"]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A report of two whole copies and a partial one, whose names and prompts would do harm as code."""
    folder = tmp_path_factory.mktemp("hostile")
    partial = cases.background_kept(PHOTOS[0], PHOTOS[3], np.random.default_rng(0)).image
    samples = write_folder(folder / "samples", [PHOTOS[2][:, ::-1], PHOTOS[4], partial, PHOTOS[7]])
    names = ["a<b>x.png", 'b"onerror="alert(1).png', os.fsdecode(b"caf\xe9.png"), "d.png"]
    for number, name in enumerate(names):
        (samples / f"{number}.png").rename(samples / name)
    train = write_folder(folder / "train", PHOTOS[::2], "={}+1.png")
    evaluate(samples, train=train, groups=[*PROMPTS, *PROMPTS], cache=False).save(folder)
    return folder


def test_names_and_prompts_stay_text_in_a_spreadsheet(hostile):
    assert [row["group"] for row in rows(hostile / "samples.csv")[:2]] == [PROMPTS[0], "'=1+1"]
    assert {row["source_name"] for row in rows(hostile / "copies.csv")} == {"'=0+1.png", "'=1+1.png", "'=2+1.png"}


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def test_page_in_a_browser(hostile, browser):
    tab, requests, errors = browser.new_page(), [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", errors.append)
    tab.goto((hostile / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [(hostile / "report.html").as_uri()]
    assert (tab.inner_text("h1"), tab.locator("[onerror]").count()) == ("Copying", 0)
    assert PROMPTS[0] in tab.inner_text("#groups")
    assert "a<b>x.png" in tab.inner_text("#copies")
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert [tab.locator(selector).count() for selector in (".card.whole", ".partial svg", "#closest .card")] == [
        2,
        1,
        1,
    ]

    def visible_copies():
        return [tab.locator(f"#copies {part}:visible").count() for part in (".card", "tr[data-kind]")]

    tab.select_option("#group", label=PROMPTS[0])
    assert visible_copies() == [2, 2]
    tab.select_option("#kind", "partial")
    assert visible_copies() == [1, 1]

    for width in 1280, 340:
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        tab.focus("#group")
        for key in "Tab", "Enter":
            tab.keyboard.press(key)
        assert tab.locator("dialog #left").bounding_box()["width"] > 0.3 * min(width, 1000)
        assert not tab.is_visible("#overlay")
        tab.keyboard.press("Enter")
        assert tab.is_visible("#overlay img")
        tab.keyboard.press("Escape")
        assert tab.evaluate("document.activeElement.className") == "enlarge"
    assert errors == []


def test_flipping_shows_the_source_aligned(hostile, browser):
    """The first sample is mirrored, so only an aligned source looks the same."""
    tab = browser.new_page()
    tab.goto((hostile / "report.html").as_uri())
    tab.click(".card:has-text('a<b>x.png') .enlarge")
    sample = tab.locator("#left").screenshot()
    tab.click("#flip")
    shots = [sample, tab.locator("#left").screenshot(), tab.locator("#right").screenshot()]
    sample, aligned, source = (np.array(Image.open(io.BytesIO(each)).resize((64, 64)), float) for each in shots)
    assert abs(aligned - sample).mean() < 3 < abs(source - sample).mean()


def test_a_page_of_many_copies_pictures_some_and_lists_all():
    page = evaluate(TRAIN[np.arange(600) % 200], audit_train=False).to_html()
    assert (page.count('class="card whole"'), page.count('<tr data-kind="whole"')) == (200, 600)
