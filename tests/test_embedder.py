import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

import gpucopy
from benchmarks.timing import random_inception
from gpucopy.backbones import dinov2 as network_code
from gpucopy.backbones import weights as weight_files
from gpucopy.errors import InputError, WeightsError
from gpucopy.hardware import exact_math
from gpucopy.resize import frame, resize, resize_by_products
from tests import dinov2_reference
from tests.images import scenes


def nchw(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def relative_error(found, expected):
    return float((found.cpu() - expected).norm() / expected.norm())


def normalised(images):
    return transforms.Normalize(network_code.MEAN, network_code.STD)(nchw(images) / 255)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("float16", 5e-3), ("bfloat16", 3e-2)])
def test_dinov2_matches_timm(precision, tolerance, dinov2, device):
    network, weights = dinov2
    images = scenes(3 if precision == "float32" else 1, 224)
    features = gpucopy.Embedder(weights=weights, device=device, precision=precision, batch_size=2)(nchw(images))
    assert (features.dtype, features.device) == (torch.float32, device)
    assert relative_error(features, network(normalised(images))) < tolerance


@pytest.fixture(scope="module")
def metas_weights():
    try:
        return weight_files.download(network_code.MODELS["dinov2-small"][0])
    except OSError as error:
        pytest.skip(f"DINOv2's weights could not be downloaded: {error}")


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("auto", 3e-2)])
def test_dinov2_matches_transformers_on_metas_weights(precision, tolerance, metas_weights, device, monkeypatch):
    """transformers resamples the position embeddings without Meta's offset, which has its own test below."""
    monkeypatch.setattr(network_code, "POSITION_OFFSET", 0)
    embedder = gpucopy.Embedder(weights=metas_weights, device=device, precision=precision)
    images, expected = dinov2_reference.pictures().to(device), torch.from_numpy(np.load(dinov2_reference.STORED))
    assert relative_error(embedder(images), expected[:, 0]) < tolerance
    with exact_math():
        assert relative_error(embedder.run([images], tokens=True)[:, dinov2_reference.TOKENS], expected) < tolerance


def test_int16_is_refused_for_other_backbones():
    with pytest.raises(InputError, match="only for DINOv2"):
        gpucopy.Embedder("inception", precision="int16", device="cpu")


def test_position_embeddings_are_resampled_as_in_metas_model():
    """Meta's factor of 16.1/37 puts output column j at input column (j + 0.5) × 37/16.1 − 0.5."""
    ramp = torch.arange(37.0).repeat(37)[None, :, None]
    expected = (torch.arange(16) + 0.5) * 37 / 16.1 - 0.5
    torch.testing.assert_close(
        network_code.resample_positions(ramp)[0, 1:16, 0], expected[1:], atol=0.06, rtol=0
    )  # 0 is clamped


def test_inception_matches_torch_fidelity(tmp_path, device):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    weights, images = random_inception(tmp_path), nchw(scenes(2, 50)).contiguous()
    expected, logits = FeatureExtractorInceptionV3("fid", ["2048", "logits_unbiased"], weights)(images)
    embedder = gpucopy.Embedder("inception", weights=weights, device=device, precision="float32")
    features = embedder(images)
    assert relative_error(embedder.logits(features), logits) < 1e-4
    assert (features.cpu() - expected).abs().max() < 1e-4 * expected.abs().max()
    for precision in "auto", "bfloat16":
        embedder = gpucopy.Embedder("inception", weights=weights, device=device, precision=precision)
        assert relative_error(embedder(images[:1]), expected[:1]) < 0.03


def test_timm_model_from_a_local_file(tmp_path, device):
    network, images = timm.create_model("resnet10t").eval(), scenes(2, 176)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    network.reset_classifier(0)
    features = gpucopy.embed(images, "resnet10t", weights=tmp_path, device=device, precision="float32")
    assert relative_error(features, network(normalised(images)).detach()) < 1e-4


@pytest.mark.parametrize("shape", [(32, 32), (500, 333), (20, 900), (2100, 1500)])
@pytest.mark.parametrize("side", [32, 224])
def test_resizing_matches_pillow(shape, side, device):
    image = np.random.default_rng(0).integers(40, 216, (*shape, 3), dtype=np.uint8)
    expected = nchw(np.array(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))[None]).float()
    for method in resize, resize_by_products:
        difference = (method(nchw(image[None]).to(device), side, side).cpu() - expected).abs()
        assert difference.max() <= 2
        assert difference.mean() < 0.3  # rounding between the two passes, whose order Pillow varies


def test_framing_matches_torchvision():
    image = scenes(1, 101)[0, :, :67]
    shrink = transforms.Resize(40, transforms.InterpolationMode.BICUBIC)
    expected = transforms.Compose([shrink, transforms.CenterCrop(35), transforms.PILToTensor()])
    assert (frame(nchw(image[None]), 40, 35)[0].float() - expected(Image.fromarray(image))).abs().max() <= 1


def test_own_module_gets_unit_floats_and_is_left_alone(device):
    module, images = nn.Sequential(nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(3, eps=1e-12)), scenes(5)
    features = gpucopy.embed([images, scenes(2, 48)], module, device=device)
    torch.testing.assert_close(features[:5].cpu(), nchw(images).float().mean((2, 3)) / 255)
    assert module.training
    assert module[2].weight.requires_grad
    assert not module[2].weight.is_cuda


def test_batch_shrinks_when_memory_runs_out(device):
    class Greedy(nn.Module):
        def forward(self, images):
            if len(images) > 3:
                raise torch.OutOfMemoryError
            return images.mean((2, 3))

    embedder, images = gpucopy.Embedder(Greedy(), device=device, batch_size=16), scenes(41)
    torch.testing.assert_close(gpucopy.embed(images, embedder).cpu(), nchw(images).float().mean((2, 3)) / 255)
    assert embedder.batch_size == 2


def test_only_inception_has_logits():
    with pytest.raises(InputError, match="backbone='inception'"):
        gpucopy.Embedder("pixels").logits(torch.zeros(2, 3072))


def test_floats_are_refused():
    with pytest.raises(InputError, match=r"uint8.*gpucopy\.embed"):
        gpucopy.Embedder("pixels")(torch.rand(2, 3, 8, 8))


def test_weights_that_do_not_fit(dinov2, tmp_path):
    with pytest.raises(WeightsError, match="another DINOv2 model"):
        gpucopy.Embedder("dinov2-base", weights=dinov2[1])
    with pytest.raises(WeightsError, match=r"missing\.pt"):
        gpucopy.Embedder(weights=tmp_path / "missing.pt")
    torch.save({"cls_token": np.zeros(3)}, tmp_path / "pickled.pt")
    with pytest.raises(WeightsError, match="not a file of plain tensors"):
        gpucopy.Embedder("inception", weights=tmp_path / "pickled.pt")


def test_unknown_backbone_lists_the_known():
    with pytest.raises(InputError, match="dinov2-small, dinov2-base"):
        gpucopy.Embedder("dinov2-smal")
