"""A user's own network: its preprocessing, TorchScript files, and the key under which its features are cached."""

import hashlib
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

import gpucopy
from gpucopy.backbones import table
from gpucopy.backbones.base import Backbone
from gpucopy.cli import main
from gpucopy.errors import InputError, WeightsError
from tests.images import scenes, write_folder
from tests.test_embedder import nchw

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

IMAGES = scenes(4, 40)
IMAGENET = {"input_mean": (0.485, 0.456, 0.406), "input_std": (0.229, 0.224, 0.225)}


def network(channels=3, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()).eval()


def key(module, **options):
    return gpucopy.Embedder(module, device="cpu", **options).cache_key


def test_preprocessing_matches_torchvision(device):
    steps = [transforms.Resize((20, 30), transforms.InterpolationMode.BICUBIC), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize(*IMAGENET.values())])
    expected = torch.stack([prepare(Image.fromarray(image)) for image in IMAGES]).flatten(1)
    embedder = gpucopy.Embedder(nn.Identity(), device=device, input_size=(20, 30), **IMAGENET)
    one_level = 1 / 255 / 0.224
    torch.testing.assert_close(gpucopy.embed(IMAGES, embedder).cpu(), expected, atol=1.01 * one_level, rtol=0)


def test_one_channel_is_pillows_grey_and_leaves_grey_images_exact(device):
    embedder = gpucopy.Embedder(nn.Identity(), device=device, input_channels=1)
    grey = torch.from_numpy(np.stack([Image.fromarray(image).convert("L") for image in IMAGES]))
    torch.testing.assert_close(embedder(nchw(IMAGES)).cpu(), grey.flatten(1) / 255, atol=0.51 / 255, rtol=0)
    assert torch.equal(embedder(grey[:, None]), grey.to(device).flatten(1) / 255)


def test_a_network_that_takes_other_images_names_the_options():
    with pytest.raises(InputError, match=r"shape \(4, 3, 40, 40\).*input_channels"):
        gpucopy.Embedder(network(channels=1))(nchw(IMAGES))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_size": 0}, "input_size must be"),
        ({"input_size": (3, 8, 8)}, "input_size must be"),
        ({"input_channels": 2}, "1 or 3"),
        ({"input_channels": 1, "input_mean": (0.1, 0.2, 0.3)}, "each of the 1 input_channels"),
        ({"input_mean": "imagenet"}, "input_mean must be"),
        ({"input_std": (1, 0, 1)}, "above 0"),
        ({"backbone": "pixels", "input_size": 8}, "for your own backbone"),
        ({"backbone": "missing.torchscript.pt"}, "no model or file 'missing.torchscript.pt'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        gpucopy.Embedder(**{"backbone": nn.Identity()} | options)


EXPORTS = {
    "scripted": torch.jit.script,
    "traced": lambda module: torch.jit.trace(module, torch.zeros(1, 3, 8, 8)),
    "frozen": lambda module: torch.jit.freeze(torch.jit.script(module)),  # its weights are constants in its code
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_a_torchscript_file_equals_its_module_and_is_known_by_its_content(export, tmp_path, device):
    options = IMAGENET | {"input_size": 16, "device": device}
    export(network()).save(path := tmp_path / "net.torchscript.pt")
    embedder = gpucopy.Embedder(str(path), **options)
    torch.testing.assert_close(embedder(nchw(IMAGES)), gpucopy.Embedder(network(), **options)(nchw(IMAGES)))
    assert gpucopy.Embedder(path, **options).cache_key == embedder.cache_key

    export(network(seed=1)).save(path)
    replaced = gpucopy.Embedder(path, **options)
    assert replaced.cache_key != embedder.cache_key
    assert replaced.identity != embedder.identity


def test_the_command_line_takes_a_torchscript_file_and_caches_its_features(tmp_path, monkeypatch):
    torch.jit.script(network(channels=1)).save(tmp_path / "net.pt")
    folder, out = write_folder(tmp_path / "images", IMAGES), tmp_path / "features.safetensors"
    command = ["embed", str(folder), "--backbone", str(tmp_path / "net.pt"), "--out", str(out), "--device", "cpu"]
    command += ["--input-size", "[16, 20]", "--input-channels", "1", "--input-mean", "0.5", "--input-std", "[0.25]"]
    options = {"input_size": (16, 20), "input_channels": 1, "input_mean": 0.5, "input_std": 0.25}
    expected = gpucopy.Embedder(network(channels=1), device="cpu", **options)(nchw(IMAGES))
    for _ in range(2):
        out.unlink(missing_ok=True)
        assert main(command) == 0
        torch.testing.assert_close(gpucopy.embed(out).cpu(), expected)
        monkeypatch.setattr(gpucopy.Embedder, "run", None)  # the second time, the network must not run


def test_a_torchscript_file_without_preprocessing_is_warned_of(tmp_path):
    torch.jit.script(network()).save(tmp_path / "net.pt")
    with pytest.warns(UserWarning, match="input_mean"):
        gpucopy.Embedder(tmp_path / "net.pt")


def test_a_file_of_weights_is_not_taken_for_torchscript(tmp_path):
    torch.save(network().state_dict(), tmp_path / "weights.pt")
    with pytest.raises(WeightsError, match=r"torch\.jit\.save"):
        gpucopy.Embedder(tmp_path / "weights.pt")


def test_a_plain_module_keeps_the_identity_that_saved_references_record():
    state = network().state_dict()
    digest = hashlib.sha256(state["0.bias"].numpy().tobytes() + state["0.weight"].numpy().tobytes()).hexdigest()[:32]
    expected = {"backbone": "Sequential", "precision": "float32", "weights_digest": digest}
    assert gpucopy.Embedder(network()).identity == expected
    assert gpucopy.Embedder(network(), input_mean=0).identity == expected
    assert gpucopy.Embedder(network(), input_mean=0.5).identity != expected


def defined(body="x.mean((2, 3))", preamble=""):
    """Modules of one name and no weights, as a notebook's cell defines them each time that it is edited."""
    names = {"nn": nn, "__name__": "__main__"}
    exec(f"{preamble}\nclass Net(nn.Module):\n def forward(self, x): return {body}", names)
    return names["Net"]()


def hooked(factor):
    module = nn.Flatten()
    module.register_forward_hook(lambda _module, _inputs, output: factor * output)
    return module


def test_modules_that_differ_in_any_way_have_different_keys():
    only_if_large = "x.mean((2, 3)) * (1 if x.shape[2] < LIMIT else 2)"  # which no probe image would show
    modules = [network(), network(seed=1), nn.AdaptiveAvgPool2d(2), nn.AdaptiveAvgPool2d(3), nn.AdaptiveMaxPool2d(2)]
    modules += [defined(), defined("x.amax((2, 3))"), hooked(2), hooked(3)]
    modules += [defined(only_if_large, f"LIMIT = {limit}") for limit in (500, 600)]
    modules += [defined("pool(x)", f"def pool(x): return x.mean(2) * (x.shape[2] < {limit})") for limit in (500, 600)]
    modules += [defined("x.mean(2) * CONFIG['gain']", f"CONFIG = dict(gain={gain})") for gain in (2, 3)]
    modules += [nn.Sequential(transforms.Normalize(mean, 1), network()) for mean in (0.4, 0.5)]
    modules += [torch.jit.script(nn.AdaptiveAvgPool2d(side)) for side in (2, 3)]
    keys = [key(module) for module in modules]
    keys += [key(network(), **options) for options in ({"input_size": 8}, {"input_size": 9}, {"input_std": 2})]
    assert None not in keys
    assert len(set(keys)) == len(keys)


def composite():
    return nn.Sequential(transforms.Normalize(0.5, 1), network(), nn.Unflatten(1, (1, 4, 4)), defined())


def test_the_key_is_the_same_after_use_and_in_another_process():
    embedder = gpucopy.Embedder(composite(), device="cpu")
    before = embedder.cache_key
    embedder(nchw(IMAGES))
    assert embedder.cache_key == before
    program = "from tests.test_own_backbone import composite, key; print(key(composite()))"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == before, result.stderr


def test_a_module_that_cannot_be_described_is_not_cached():
    class Locked(nn.Flatten):
        held = (threading.Lock(),)

    assert key(Locked()) is None


def test_a_new_backbone_is_a_subclass_and_a_table_row(monkeypatch):
    class MeanColour(Backbone):
        input_size = (8, 8)

        def forward(self, images):
            return images.float().mean((2, 3))

    monkeypatch.setitem(table.BACKBONES, "mean-colour", MeanColour)
    features = gpucopy.embed(IMAGES, "mean-colour", device="cpu")
    torch.testing.assert_close(features, nchw(IMAGES).float().mean((2, 3)), atol=1, rtol=0)
