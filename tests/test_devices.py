"""Without a GPU, nothing else would notice a tensor that was left on the wrong device."""

import numpy as np
import pytest
import torch

import gpucopy
from benchmarks import cases
from gpucopy import hardware
from gpucopy.bench.planting import distort
from tests.pretend_gpu import GPU, PretendGpu
from tests.test_verification import OTHERS, SMALL, TRAIN, found

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run on the real GPU")


@pytest.fixture(params=[2**36, 0], ids=["roomy", "full"])
def pretend_gpu(request, monkeypatch):
    """Too old for Triton or half precision. When it is full, the features stay on the host."""
    answers = {
        "is_available": False,  # so that nothing uses it unasked
        "device_count": 2,
        "get_device_capability": (6, 0),
        "mem_get_info": (request.param, 2**36),
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(hardware, "_CUDA", hardware._CPU)
    return PretendGpu()


def test_the_pretence_refuses_what_cuda_refuses():
    with PretendGpu():
        there, here = torch.arange(3, device=GPU), torch.arange(3)
        assert (there[here] + 1).is_cuda
        assert torch.equal(there.cpu(), here)
        for mistake in lambda: there + here, lambda: here[there], lambda: there @ there, there.numpy:
            with pytest.raises(AssertionError):
                mistake()


def test_photographs_give_the_same_copies(pretend_gpu):
    rng = np.random.default_rng(0)
    train = [*TRAIN, *distort(TRAIN[3:], "smaller 2", rng), SMALL[0]]
    samples = [cases.rotated(TRAIN[0], None, rng).image, cases.pasted(TRAIN[1], OTHERS[0], rng).image, *SMALL[:2]]
    with pretend_gpu:
        report = gpucopy.evaluate(samples, train=train, heldout=OTHERS[1:], device=GPU)
        assert "partial copy" in report.to_html()
    assert found(report) == [(0, 0, "whole"), (1, 1, "partial"), (2, 5, "whole")]
    assert (report.settings["device"], report.audit.train) == ("cuda", 2 / 6)


def test_small_images_give_the_same_figures(pretend_gpu):
    samples = np.concatenate([SMALL[:20], SMALL[1000:1080]])
    options = {"train": SMALL[:300], "heldout": SMALL[290:400], "backbone": "pixels", "quality": True}
    expected = gpucopy.evaluate(samples, **options)
    with pretend_gpu:
        report = gpucopy.evaluate(samples, **options, device=GPU)
    assert found(report) == found(expected)
    assert report.metrics() == pytest.approx(expected.metrics(), rel=0.01, abs=0.05)
