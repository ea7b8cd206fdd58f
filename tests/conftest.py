import pytest
import torch

from gpucopy.kernels import cuda, x86


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")


@pytest.fixture(autouse=True)
def kernels_stay_on():
    """A kernel that fails is replaced by plain torch, so the test that it failed in would pass."""
    yield
    assert cuda.family.is_on
    assert x86.family.is_on


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GPUCOPY_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """timm's DINOv2-small with random weights, as an oracle, and the file that holds them."""
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    network = timm.create_model("vit_small_patch14_dinov2", img_size=224, init_values=0.3).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter += 0.02 * torch.randn_like(parameter)  # or every bias and norm would be trivial
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(network.state_dict(), path)
    return network, path
