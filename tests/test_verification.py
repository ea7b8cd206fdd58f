"""Small versions of the rows in benchmarks/verification.py, on the demo's photographs."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps
from torchvision.utils import make_grid

import gpucopy
from benchmarks import cases
from gpucopy.bench.planting import distort
from gpucopy.bench.tiles import photo_tiles
from gpucopy.copies.alignment import refine
from gpucopy.copies.filters import Band, warp
from tests.images import scenes

FOLDER = Path(gpucopy.__file__).parent / "bench" / "photographs"
PHOTOS = [np.array(Image.open(path).convert("RGB").resize((256, 256))) for path in sorted(FOLDER.glob("*.webp"))]
TRAIN, OTHERS = PHOTOS[::2], PHOTOS[1::2]
SMALL = scenes(1500)


def rng(seed=0):
    return np.random.default_rng(seed)


@functools.cache
def embedder(name, device):
    return gpucopy.Embedder(name, device=device)


def evaluate(generated, train, device="cpu", backbone="pixels", **options):
    return gpucopy.evaluate(generated, train=train, backbone=embedder(backbone, device), **options)


def found(report):
    return sorted((copy.index, copy.source, copy.kind) for copy in report.copies)


def whole(pairs):
    return [(index, source, "whole") for index, source in pairs]


@pytest.mark.parametrize("distortion", ["exact", "noise 8"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_few_copies_among_many(count, distortion, device):
    samples = np.concatenate([distort(SMALL[:count], distortion, rng()), SMALL[1000:]])
    report = evaluate(samples, SMALL[:300], device, audit_train=False)
    assert found(report) == whole((row, row) for row in range(count))
    assert (report.verdict, report.copies[0].area) == ("copying", 1)


@pytest.mark.parametrize("images", [SMALL, PHOTOS], ids=["small", "large"])
def test_one_training_image_and_one_sample(images, device):
    report = evaluate(np.stack(distort(images[:1], "noise 8", rng())), np.stack(images[:1]), device, quality=True)
    assert found(report) == whole([(0, 0)])
    assert (report.ct, report.quality, report.detection_limit) == (None, {}, 1)
    assert "needs held-out images" in report.left_out["C_T"]
    assert evaluate(np.stack(images[2:3]), np.stack(images[:1]), device).verdict == "nothing found"


@pytest.mark.parametrize("leaked", [10, 100])
def test_leaks_pardon_no_sample(leaked):
    heldout = np.concatenate([SMALL[:leaked], SMALL[500 + leaked : 600]])
    report = evaluate(np.concatenate([SMALL[:90], SMALL[1000:1010]]), SMALL[:300], heldout=heldout)
    assert found(report) == whole((row, row) for row in range(90))
    assert (report.audit.heldout, report.problems) == (leaked / 100, [])


def test_duplicates_in_the_training_set_pardon_no_sample():
    versions = [distort(TRAIN, kind, rng()) for kind in ("jpeg 70", "mirrored", "smaller 2", "noise 4", "brighter")]
    train = TRAIN + [image for version in versions for image in version]
    samples = [*distort(TRAIN[:2], "noise 8", rng(1)), cases.background_kept(TRAIN[0], OTHERS[1], rng()).image]
    report = evaluate(samples, train)
    assert [(index, source % 4, kind) for index, source, kind in found(report)] == [
        *whole([(0, 0), (1, 1)]),
        (2, 0, "partial"),
    ]


@pytest.mark.parametrize("make", [cases.cropped, cases.rotated, cases.background_kept, cases.pasted])
def test_parts_are_found_and_marked(make, device):
    made = [make(source, other, rng(seed)) for seed, (source, other) in enumerate(zip(TRAIN, OTHERS, strict=True))]
    samples = [cases.degrade(each.image, rng()) for each in made]
    report = evaluate(samples + OTHERS, TRAIN, device, "dinov2-small")
    kind = "whole" if make in (cases.cropped, cases.rotated) else "partial"
    assert found(report) == [(row, row, kind) for row in range(4)]
    for copy in report.copies:
        assert cases.intersection_over_union(copy.mask, made[copy.index].region) > 0.5
        assert copy.area == copy.mask.mean()


def test_a_centre_crop_and_a_squeeze_of_a_wide_photograph():
    wide = [np.array(Image.open(FOLDER / f"{name}.webp")) for name in ("coffee", "chelsea", "rocket")]
    cropped = np.array(Image.fromarray(wide[0][:, 100:500]).resize((128, 128)))
    squeezed = np.array(Image.fromarray(wide[1]).resize((128, 128)))
    assert found(evaluate([cropped, squeezed, np.rot90(wide[2])], wide)) == whole([(0, 0), (1, 1), (2, 2)])


@pytest.mark.parametrize("name", ["coffee", "chelsea"])
def test_a_small_centre_crop_of_a_wide_photograph(name):
    wide = ImageOps.fit(Image.open(FOLDER / f"{name}.webp"), (336, 224))
    assert found(evaluate([np.array(ImageOps.fit(wide, (32, 32)))], [np.array(wide)])) == whole([(0, 0)])


def test_streams_and_saved_references_verify(tmp_path):
    batches = (image[None] for image in TRAIN)
    gpucopy.Reference(train=batches, backbone=embedder("dinov2-small", "cpu")).save(tmp_path / "large.safetensors")
    reference = gpucopy.Reference.load(tmp_path / "large.safetensors", backbone=embedder("dinov2-small", "cpu"))
    pasted = cases.pasted(TRAIN[0], OTHERS[2], rng()).image
    assert found(reference.evaluate(iter([pasted[None], OTHERS[0][None]]))) == [(0, 0, "partial")]

    def bytes_beyond_the_thumbnail(images):
        kept = reference.embed(images).tensors()
        return sum(kept[name].nbytes for name in kept.keys() - {"features", "thumbnails"}) / len(images)

    assert bytes_beyond_the_thumbnail(OTHERS[:1]) <= 20_000
    assert bytes_beyond_the_thumbnail(SMALL[:1]) <= 16


def test_copies_are_found_however_the_trainer_read_the_file(tmp_path):
    alpha = Image.new("L", (256, 256))
    ImageDraw.Draw(alpha).ellipse((70, 40, 190, 220), fill=255)
    cut_out, upright = Image.fromarray(TRAIN[0]), Image.fromarray(TRAIN[1][:192])
    cut_out.putalpha(alpha)
    cut_out.save(tmp_path / "0.png")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    upright.save(tmp_path / "1.jpg", exif=exif)

    on_colours = [
        Image.alpha_composite(Image.new("RGBA", (256, 256), colour), cut_out) for colour in ("white", "black")
    ]
    seen = [*on_colours, cut_out, upright, upright.rotate(-90, expand=True), Image.fromarray(OTHERS[1])]
    report = evaluate([np.array(each.convert("RGB").resize((128, 128))) for each in seen], tmp_path)
    assert found(report) == whole([(0, 0), (1, 0), (2, 0), (3, 1), (4, 1)])
    assert (report.counts["train"], report.audit.train) == (2, 0)


def ones(count, seed):
    """Strokes as alike as handwritten ones are."""
    images = []
    for slant, length, shift in rng(seed).uniform(-1, 1, (count, 3)):
        picture = Image.new("L", (128, 128))
        ends = (64 + 12 * slant + shift, 24 + 5 * length, 64 - 12 * slant + 3 * shift, 104 - 5 * length)
        ImageDraw.Draw(picture).line(ends, fill=255, width=round(12 + 3 * shift))
        images.append(np.array(picture.resize((32, 32), Image.Resampling.LANCZOS)))
    return np.stack(images)


def test_plain_shapes_are_not_copies_of_a_few_like_them():
    train = np.concatenate([ones(3, 0)[..., None].repeat(3, 3), SMALL[:9]])
    assert found(evaluate(ones(30, 1), train)) == []


@pytest.mark.parametrize("kind", ["watermark", "form"])
def test_what_all_images_share_is_no_copy(kind, device):
    if kind == "watermark":
        tiles = [np.array(Image.fromarray(tile).resize((192, 192))) for tile in photo_tiles(128)[:24]]
        images = list(map(cases.watermarked, tiles))
    else:
        images = [cases.form_page(rng(seed)) for seed in range(24)]
    copies = distort(images[:3], "noise 8, jpeg 60, exact", rng())
    report = evaluate(copies + images[14:], images[:14], device)
    assert found(report) == whole((row, row) for row in range(3))
    assert report.audit.train == 0


def plain(kind, side, seed):
    generator = rng(seed)
    if kind == "polygon":
        picture, (x, y) = Image.new("RGB", (256, 256), "white"), generator.integers(70, 186, 2).tolist()
        circle, colour = (x, y, int(generator.integers(30, 65))), tuple(generator.integers(0, 256, 3).tolist())
        ImageDraw.Draw(picture).regular_polygon(circle, int(generator.choice([3, 4, 5, 40])), seed, fill=colour)
        return np.array(picture.resize((side, side)))
    shape, method = {"stripes": ((1, 8, 3), "NEAREST"), "gradient": ((2, 2, 3), "BICUBIC")}[kind]
    colours = Image.fromarray(generator.integers(0, 256, shape, np.uint8))
    return np.array(colours.resize((side, side), Image.Resampling[method]))


@pytest.mark.parametrize("side", [32, 64])
@pytest.mark.parametrize("kind", ["polygon", "stripes", "gradient"])
def test_a_plain_picture_is_a_copy_only_if_it_is_the_same(kind, side):
    images = np.stack([plain(kind, side, seed) for seed in range(40)])
    assert found(evaluate(images[18:], images[:20])) == whole([(0, 18), (1, 19)])


def test_a_turned_silhouette_is_a_copy_only_if_it_keeps_its_shape():
    def wing(stretch):
        outline = [(-9, 3), (0, -5), (9, 3), (7, 5), (4, 2), (2, 4), (0, 2), (-2, 4), (-4, 2), (-7, 5)]
        picture = Image.new("RGB", (256, 256), "skyblue")
        ImageDraw.Draw(picture).polygon([(128 + 10 * stretch * x, 128 + 10 * y) for x, y in outline], "black")
        return np.array(picture.resize((32, 32)))

    (same,) = distort([np.rot90(wing(1))], "noise 8", rng())
    assert found(evaluate([same, np.rot90(wing(1.15))], [wing(1)])) == whole([(0, 0)])


def test_a_plain_picture_that_lost_its_colours_is_a_copy():
    picture = Image.new("RGB", (256, 256), "navy")
    ImageDraw.Draw(picture).polygon([(40, 150), (120, 70), (220, 160), (150, 130), (110, 190)], "orange")
    small = np.array(picture.resize((32, 32)))
    assert found(evaluate(distort([small], "grey", rng()), [small])) == whole([(0, 0)])


def test_a_blurred_large_copy_is_found():
    assert found(evaluate(distort(TRAIN[:1] + OTHERS[1:3], "blur 5", rng()), TRAIN)) == whole([(0, 0)])


def lettered(image, text, top):
    picture = Image.fromarray(image)
    ImageDraw.Draw(picture).text(
        (4, top), text, "white", ImageFont.load_default(22), stroke_width=2, stroke_fill="black"
    )
    return np.array(picture)


def test_a_photograph_under_several_captions_is_not_a_form():
    photo, *others = photo_tiles(96)[:51]
    captioned = [lettered(photo, word, 14 * number) for number, word in enumerate(cases.WORDS[:5])]
    report = evaluate(np.stack(distort([photo], "noise 3", rng())), np.stack(others + captioned), audit_train=False)
    assert [copy.source >= len(others) for copy in report.copies] == [True]


def test_a_mark_on_some_training_images_is_no_copy():
    images = [np.array(Image.fromarray(tile).resize((192, 192))) for tile in photo_tiles(96)[:50]]
    train = [cases.watermarked(image) if number % 6 == 0 else image for number, image in enumerate(images[:42])]
    assert found(evaluate(list(map(cases.watermarked, images[42:])), train, audit_train=False)) == []


def test_blank_samples_are_counted_and_are_not_copies():
    black = np.zeros_like(SMALL[:1])
    samples = np.concatenate(
        [black.repeat(20, 0), distort(black.repeat(10, 0) + 128, "noise 8", rng()), SMALL[1000:1070]]
    )
    report = evaluate(samples, np.concatenate([black, SMALL[:200]]))
    assert (report.copies, report.blank, report.problems) == ((), 30, [])
    assert "Blank samples  30" in str(report)
    assert "75.0% of the samples are blank" in evaluate(samples[:40], SMALL[:200]).problems[0]


def test_swapped_roles_are_a_problem():
    samples = np.concatenate([SMALL[:10], SMALL[1000:1090]])
    assert evaluate(samples, SMALL[:200], heldout=SMALL[200:400]).problems == []
    swapped = evaluate(samples, SMALL[200:400], heldout=SMALL[:200])
    assert "are copied by 10 samples" in swapped.problems[0]
    assert "No copies" not in str(swapped)


@pytest.mark.parametrize(("columns", "rows", "padding"), [(2, 2, 0), (4, 4, 2), (8, 8, 2), (8, 8, 0), (4, 1, 0)])
def test_grids_of_samples_are_a_problem(columns, rows, padding):
    tiles = torch.from_numpy(photo_tiles(48)).permute(0, 3, 1, 2)
    grids = torch.stack([make_grid(part, columns, padding) for part in tiles[100:].split(columns * rows)[:5]])
    assert "look like grids" in evaluate(grids, tiles[:100]).problems[0]


@pytest.mark.parametrize(("columns", "rows"), [(8, 1), (2, 2)])
def test_grids_without_visible_seams_are_known_by_their_size(columns, rows):
    digits = torch.from_numpy(ones(40, 0))[:, None]
    grids = torch.stack([make_grid(part, columns) for part in digits[:16].split(columns * rows)])
    assert "look like grids" in evaluate(grids, digits).problems[0]


def test_photographs_and_forms_are_not_grids():
    forms = [cases.form_page(rng(seed)) for seed in range(6)]
    assert evaluate(forms[:3], forms[3:]).problems == []
    letterboxed = [np.pad(photo[:144], [(56, 56), (0, 0), (0, 0)]) for photo in OTHERS]
    assert evaluate(letterboxed, TRAIN).problems == []
    assert [evaluate([photo], SMALL[:20]).problems for photo in PHOTOS] == [[]] * len(PHOTOS)


@pytest.mark.parametrize("change", ["blur 1.5", "brighter 1.5"])
def test_a_shifted_heldout_set_is_reported_and_changes_no_verdict(change):
    report = evaluate(SMALL[1000:1300], SMALL[:400], heldout=np.stack(distort(SMALL[400:700], change, rng())))
    assert report.verdict == "nothing found"
    assert "differ from the training images" in report.notes[0]


@pytest.mark.parametrize("seed", range(3))
def test_refinement_recovers_a_known_transform(seed, device):
    source = torch.from_numpy(scenes(1, 48, seed)).float().mean(3).to(device)
    truth = torch.eye(3)[None]
    truth[0, :2] += torch.from_numpy(rng(seed).uniform(-0.04, 0.04, (2, 3)))
    query = 0.7 * warp(source, truth.to(device), 48)[0] + 20
    fitted, _ = refine(query, source, torch.eye(3, device=device)[None], Band(0.7, 2), steps=8)
    torch.testing.assert_close(fitted.cpu(), truth, atol=0.004, rtol=0)
