"""Applies the x86 int16 kernels to a float32 DINOv2 from outside, by swapping its modules.

Activations stay float32. Moved off the CPU, or if the kernels are switched off, each module runs in plain torch.
"""

import dataclasses
import functools

import torch
from torch import Tensor

from gpucopy.backbones.base import Request
from gpucopy.backbones.dinov2 import TOKENS, Attention, DinoV2, Linear
from gpucopy.kernels import x86


def build_dinov2(request: Request) -> DinoV2:
    """In int16 where that was asked for or is fastest, and the kernels work. Otherwise it is the plain model."""
    if request.precision == "int16" and x86.is_supported(request.device):
        request = dataclasses.replace(request, precision="float32")
        return Int16DinoV2(request) if x86.can_run_int16(request.device) else DinoV2(request)
    if request.precision == "auto" and x86.int16_is_fastest(request.device):
        return Int16DinoV2(dataclasses.replace(request, precision="float32"))
    return DinoV2(request)


class Int16Linear(Linear):
    def __init__(self, plain: Linear) -> None:
        super().__init__(plain.weight, plain.bias, torch.float32)
        self._quantise()
        self.register_load_state_dict_post_hook(Int16Linear._quantise)

    def _quantise(self, *_: object) -> None:
        self._quantised = x86.int16_linear(self.weight.cpu(), self.bias.cpu())

    def forward(self, x: Tensor) -> Tensor:
        return self._quantised(x) if x86.can_run_int16(x.device) else super().forward(x)


class Int16Attention(Attention):
    def forward(self, heads: Tensor, count: int) -> Tensor:
        return x86.int16_attention(heads, count) if x86.can_run_int16(heads.device) else super().forward(heads, count)


class Int16DinoV2(DinoV2):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.batch_size = 4 * max(2, torch.get_num_threads())  # each thread takes whole images
        self.patches = Int16Linear(self.patches)
        for block in self.blocks:
            for name, child in block.named_children():
                setattr(block, name, Int16Linear(child) if isinstance(child, Linear) else Int16Attention())

    @property
    def precision(self) -> str:
        return "int16" if x86.can_run_int16(self.positions.device) else "float32"

    def tokens(self, images: Tensor, count: int = TOKENS) -> Tensor:
        on_one_thread = functools.partial(super().tokens, count=count)
        return x86.map_images(on_one_thread, images) if x86.can_run_int16(images.device) else on_one_thread(images)
