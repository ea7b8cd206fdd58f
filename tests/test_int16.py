"""DINOv2's products in 16-bit integers."""

import copy
import pickle

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

import gpucopy
from gpucopy.kernels import x86
from tests.images import scenes
from tests.test_embedder import nchw, normalised, relative_error

if not x86.is_supported(torch.device("cpu")):
    pytest.skip("needs x86 with AVX2", allow_module_level=True)

from gpucopy.kernels.x86 import threads
from gpucopy.kernels.x86.attention import attend
from gpucopy.kernels.x86.linear import QuantisedLinear


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def embedder(dinov2):
    return gpucopy.Embedder(weights=dinov2[1], device="cpu", precision="int16")


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(1, 16, 64), (7, 592, 128), (257, 384, 192), (200, 4096, 64)]
)
def test_a_layer_matches_float64_at_any_scale(tokens, inputs, outputs):
    weight = normal(outputs, inputs, seed=1) * 10 ** (2 * normal(outputs, 1, seed=2))
    x = normal(tokens, inputs) ** 3 * 10 ** (2 * normal(tokens, 1, seed=3))
    bias = weight[:, 0] * x.abs().min()
    error = QuantisedLinear(weight, bias)(x) - linear(x.double(), weight.double(), bias.double())
    assert (error.abs() < 6e-5 * x.norm(dim=1)[:, None] * weight.norm(dim=1)).all()


@pytest.mark.parametrize("inputs", [16, 384, 4096, 2**16])
def test_parallel_vectors_do_not_overflow(inputs):
    """They have the largest product that their lengths allow."""
    weight = torch.cat([torch.ones(1, inputs), normal(31, inputs), normal(32, inputs, seed=1) ** 9])
    for sign in 1, -1:
        found = QuantisedLinear(weight, torch.zeros(64))(sign * weight).diagonal()
        torch.testing.assert_close(found, sign * weight.square().sum(1), rtol=6e-3, atol=0)


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_a_token_of_zeros_or_with_a_bad_value_stays_so(value):
    x = torch.zeros(3, 32)
    x[1, 20] = value
    found = QuantisedLinear(normal(64, 32), torch.ones(64))(x)
    assert (found[::2] == 1).all()
    assert (found[1] == 1).all() if value == 0 else not found[1].isfinite().any()


@pytest.mark.parametrize(("tokens", "count"), [(1, 1), (16, 16), (65, 7), (257, 257), (257, 1)])
@pytest.mark.parametrize(("sharpness", "tolerance"), [(0, 3e-4), (1, 3e-4), (30, 3e-3)])
def test_attention_matches_float64(tokens, count, sharpness, tolerance):
    heads = normal(2, tokens, 3, 3, 64)
    heads[:, :, 0] *= sharpness
    heads[:, :, 2] *= 10 ** normal(64, seed=1)
    queries, keys, values = heads.double().permute(2, 0, 3, 1, 4)
    expected = scaled_dot_product_attention(queries[:, :, :count], keys, values).transpose(1, 2)
    assert ((attend(heads, count) - expected).abs() / values.abs().amax(2)[:, None]).max() < tolerance


def test_padding_gets_no_weight_when_every_score_is_far_below_zero():
    heads = torch.ones(1, 17, 3, 1, 64)
    heads[:, :, 1] = -1000
    torch.testing.assert_close(attend(heads, 17), torch.ones(1, 17, 1, 64), rtol=1e-4, atol=0)


def test_dinov2_matches_timm(embedder, dinov2):
    images = scenes(3, 224)
    assert relative_error(embedder(nchw(images)), dinov2[0](normalised(images))) < 1e-3
    assert embedder.identity["precision"] == "int16"


@pytest.mark.parametrize("with_openmp", [True, False])
def test_features_depend_on_neither_the_batch_nor_the_threads(with_openmp, embedder, monkeypatch):
    images = nchw(scenes(5))
    alone = torch.cat([embedder(image[None]) for image in images])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if not with_openmp:
        monkeypatch.setattr(threads, "_openmp", None)
    assert torch.equal(embedder(images), alone)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_reaches_no_thread(mode, embedder, dinov2):
    images = nchw(scenes(4))
    with mode():
        features = gpucopy.embed(images, weights=dinov2[1], device="cpu", precision="int16")
    assert torch.equal(features, embedder(images))


def test_copies_give_the_same_features(embedder):
    images = nchw(scenes(1))
    for twin in copy.deepcopy(embedder.network), pickle.loads(pickle.dumps(embedder.network)):
        assert torch.equal(twin(embedder.prepare(images)), embedder(images))


@pytest.mark.parametrize("precision", ["int16", "float32"])
def test_loaded_weights_are_used_and_change_the_identity(precision, dinov2):
    images, embedder = nchw(scenes(1)), gpucopy.Embedder(weights=dinov2[1], device="cpu", precision=precision)
    model, before, identity = torch.nn.Sequential(embedder), embedder(images), embedder.identity
    model.load_state_dict(state := copy.deepcopy(model.state_dict()))
    assert embedder.identity == identity
    model.load_state_dict({name: 4 * each if "expand.weight" in name else each for name, each in state.items()})
    assert embedder.identity != identity
    assert relative_error(embedder(images), before) > 0.01
    assert torch.equal(embedder(images), copy.deepcopy(embedder)(images))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_of_the_model_around_it_changes_nothing(dtype, embedder):
    images, model = nchw(scenes(1)), torch.nn.Sequential(copy.deepcopy(embedder))
    assert torch.equal(model.to(dtype)(images), embedder(images))
    assert model.to("meta", dtype)[0].device.type == "meta"


def test_off_the_cpu_it_is_float32(embedder):
    moved = copy.deepcopy(embedder).to("meta")
    assert moved.precision == "float32"
    assert moved.network(torch.zeros(2, 3, 224, 224, dtype=torch.uint8, device="meta")).shape == (2, 384)
