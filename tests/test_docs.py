"""The manual's examples run, its links lead somewhere, and the code keeps to its layers."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

import gpucopy
from gpucopy.backbones import table
from gpucopy.cli.parser import parse
from gpucopy.sources import opening
from tests.images import scenes, write_folder
from tests.toy import FRESH, HELDOUT, TRAIN, ValidatingToy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A tiny network stands in for DINOv2, which would take minutes."""
    monkeypatch.setitem(table.BACKBONES, "dinov2-small", lambda request: table.build(nn.AdaptiveAvgPool2d(4), request))
    monkeypatch.chdir(tmp_path)
    generated = torch.cat([TRAIN[:30], FRESH[:90]])
    for name, images in ("train", TRAIN), ("test", HELDOUT), ("samples", generated):
        write_folder(tmp_path / name, (images * 255).round().byte().permute(0, 2, 3, 1).numpy())
    names = {each.__name__: each for each in (gpucopy, Trainer, EarlyStopping, ModelCheckpoint)}
    names |= {"generated": generated, "model": ValidatingToy(0.25)}
    for block in blocks(page, "python"):
        exec(block, names)
    if "found" in names and "report" not in names:
        assert len(names["found"].kept) == len(TRAIN)
        return
    rate = names["report"].copy_rate if "report" in names else names["trainer"].callback_metrics["gpucopy/copy_rate"]
    assert rate == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("gpucopy "):
            parse(shlex.split(line, comments=True)[1:])
    assert [link for link in re.findall(r"\]\(([^)#]+)", page.read_text()) if not (page.parent / link).exists()] == []


def test_anchors_resolve():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#]*)#([^)]+)\)", page.read_text())]
    assert [link for link in links if link[2] not in anchors(link[0].parent / link[1] if link[1] else link[0])] == []


def example(page, first_line):
    (code,) = (block for block in blocks(ROOT / "docs" / page, "py") if block.startswith(first_line))
    exec(code, names := {})
    return names


def test_the_contributors_examples_work(tmp_path, monkeypatch):
    backbone = example("backbones.md", "# gpucopy/backbones/mean_colour.py")["MeanColour"]
    source = example("contributing.md", "# gpucopy/sources/hex_lines.py")["HexLines"]
    finder = example("contributing.md", "# gpucopy/copies/mean_colour_finder.py")["MeanColourFinder"]
    monkeypatch.setitem(table.BACKBONES, "mean-colour", backbone)
    monkeypatch.setitem(opening.CONTAINERS, ".hex", source)
    monkeypatch.setattr("gpucopy.copies.gallery.FINDERS", [finder])

    images = scenes(40)
    files = [write_folder(tmp_path, images) / f"{number}.png" for number in range(30)]
    (tmp_path / "train.hex").write_text("\n".join(file.read_bytes().hex() for file in files))
    assert gpucopy.embed(tmp_path / "train.hex", "mean-colour").shape == (30, 3)
    report = gpucopy.evaluate(images[28:], train=tmp_path / "train.hex", backbone="pixels")
    assert sorted(copy.source for copy in report.copies) == [28, 29]


def test_imports_point_down():
    from_the_ground_up = [
        ["search", "sources", "backbones"],
        ["embedding", "stats"],
        ["copies"],
        ["report"],
        ["evaluation"],
        ["monitor"],
        ["callback", "metric", "checkpoints", "bench"],
        ["cli"],
        ["__main__"],
    ]
    layers = {name: number for number, names in enumerate(from_the_ground_up, 1) for name in names}
    for path in ROOT.glob("gpucopy/**/*.py"):
        own = path.relative_to(ROOT / "gpucopy").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gpucopy."):
                used = node.module.split(".")[1]
                assert used == own or layers.get(used, -1) < layers.get(own, 0), path
                assert own != "stats" or used not in ("sources", "backbones"), path
