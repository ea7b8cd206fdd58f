"""DINOv2 (Oquab et al. 2023) at 224 × 224: a vision transformer, built for inference from timm's or Meta's weights.

Every gain, shift and normalisation constant is folded into the linear layer beside it, which saves a pass over the
tokens for each. Shapes are given for n images and tokens of d dimensions.
"""

from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm, linear, pad, scaled_dot_product_attention

from gpucopy.backbones import weights as weight_files
from gpucopy.backbones.base import Backbone, Request
from gpucopy.backbones.weights import Weights
from gpucopy.kernels import cuda
from gpucopy.kernels.fallback import KernelError

# Name: the repository on Hugging Face, d, and the number of blocks.
MODELS = {
    "dinov2-small": ("timm/vit_small_patch14_dinov2.lvd142m", 384, 12),
    "dinov2-base": ("timm/vit_base_patch14_dinov2.lvd142m", 768, 12),
    "dinov2-large": ("timm/vit_large_patch14_dinov2.lvd142m", 1024, 24),
}
SIZE = 224
PATCH = 14
GRID = SIZE // PATCH
TOKENS = 1 + GRID**2  # the class token, then the patches by rows
HEAD_WIDTH = 64
EPSILON = 1e-6
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
PATCH_VALUES = 3 * PATCH**2
PATCH_PADDING = -PATCH_VALUES % 16  # matrix units want a multiple of 8 or 16 inputs
POSITION_OFFSET = 0.1  # Meta's model adds this to the grid's side when it resamples the position embeddings

_addmm_activation = getattr(torch, "_addmm_activation", None)  # not public, so it may go away


class Linear(nn.Module):
    """`nn.Linear` with buffers for parameters, so that no optimiser around it sees them."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("weight", weight.to(dtype))
        self.register_buffer("bias", bias.to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Attention(nn.Module):
    """Queries, keys and values (n, tokens, 3, heads, 64) to the first `count` tokens' results (n, count, heads, 64)."""

    def forward(self, heads: Tensor, count: int) -> Tensor:
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)  # each (n, heads, tokens, 64)
        return scaled_dot_product_attention(queries[:, :, :count], keys, values).transpose(1, 2)


def add_and_norm(stream: Tensor, update: Tensor) -> Tensor:
    """Add `update` to the float32 residual stream in place. Returns the stream normalised, in the update's type."""
    if cuda.runs_on(stream.device):
        with suppress(KernelError):
            return cuda.add_and_norm(stream, update, EPSILON)
    stream.add_(update)
    return layer_norm(stream, stream.shape[-1:], eps=EPSILON).to(update.dtype)


def linear_and_gelu(layer: Linear, x: Tensor) -> Tensor:
    if x.is_cuda and x.dtype != torch.float32 and _addmm_activation:
        # cuBLAS fuses GELU's tanh form into the product; it differs by about one float16 rounding.
        fused = _addmm_activation(layer.bias, x.flatten(0, 1), layer.weight.T, use_gelu=True)
        return fused.unflatten(0, x.shape[:2])
    return torch.ops.aten.gelu_(layer(x))  # in place: a second buffer of this size costs a CPU 6%


class Block(nn.Module):
    def __init__(self, weights: Weights, name: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.qkv = _after_norm(weights, f"{name}.norm1", f"{name}.attn.qkv", dtype)
        self.attention = Attention()
        self.project = _before_scale(weights, f"{name}.attn.proj", f"{name}.ls1", dtype)
        self.expand = _after_norm(weights, f"{name}.norm2", f"{name}.mlp.fc1", dtype)
        self.contract = _before_scale(weights, f"{name}.mlp.fc2", f"{name}.ls2", dtype)

    def forward(self, stream: Tensor, update: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The residual stream and the update still to be added to it: two of (n, tokens, d) to two of (n, count, d)."""
        heads = self.qkv(add_and_norm(stream, update)).unflatten(2, (3, -1, HEAD_WIDTH))
        attended = self.attention(heads, count).flatten(2)
        del heads  # so that the next layer can have its memory
        stream = stream[:, :count].contiguous()
        normed = add_and_norm(stream, self.project(attended))
        return stream, self.contract(linear_and_gelu(self.expand, normed))


class DinoV2(Backbone):
    """The features are the last layer's class token."""

    input_size = (SIZE, SIZE)
    has_patch_tokens = True
    positions: Tensor  # (1, TOKENS, d): the residual stream before the patches are added

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.compute_dtype = request.dtype()
        repository, width, depth = MODELS[request.name]
        with weight_files.loading(request, f"model.safetensors from huggingface.co/{repository}"):
            weights = weight_files.read(request.weights or weight_files.download(repository))
            has_registers = "reg_token" in weights or "register_tokens" in weights
            if weights["cls_token"].shape[-1] != width or has_registers:
                raise ValueError("they belong to another DINOv2 model")
            self._build({name: tensor.float() for name, tensor in weights.items()}, depth)
        self.weights_digest = weight_files.digest(weights)

    def _build(self, weights: Weights, depth: int) -> None:
        # The patch layer reads v = (byte − 128) / 64, which is exact in 16 bits. The network was trained on
        # (byte / 255 − mean) / std = (v × 64 / 255 + 128 / 255 − mean) / std.
        mean = torch.tensor(MEAN, dtype=torch.float32)[:, None, None]
        std = torch.tensor(STD, dtype=torch.float32)[:, None, None]
        kernel = weights["patch_embed.proj.weight"] / std  # (d, 3, PATCH, PATCH)
        patch_weight = pad(kernel.flatten(1) * (64 / 255), (0, PATCH_PADDING))
        patch_bias = weights["patch_embed.proj.bias"] + (kernel * (128 / 255 - mean)).sum((1, 2, 3))
        self.patches = Linear(patch_weight, torch.zeros_like(patch_bias), self.compute_dtype)

        class_position = weights["cls_token"] + weights["pos_embed"][:, :1]
        patch_positions = resample_positions(weights["pos_embed"][:, 1:]) + patch_bias
        self.register_buffer("positions", torch.cat([class_position, patch_positions], 1))
        self.blocks = nn.ModuleList(Block(weights, f"blocks.{number}", self.compute_dtype) for number in range(depth))
        self.norm = Linear(weights["norm.weight"], weights["norm.bias"], torch.float32)  # holds its gain and shift

    def forward(self, images: Tensor) -> Tensor:
        return self.tokens(images, count=1)[:, 0]

    def tokens(self, images: Tensor, count: int = TOKENS) -> Tensor:
        """The last layer's first `count` tokens, float32 (n, count, d). That layer computes no others."""
        # The class token's row stays zero, so that it holds just its position.
        patches = images.new_zeros((len(images), TOKENS, PATCH_VALUES + PATCH_PADDING), dtype=self.compute_dtype)
        by_patch = images.reshape(-1, 3, GRID, PATCH, GRID, PATCH).permute(0, 2, 4, 1, 3, 5)
        values = patches[:, 1:, :PATCH_VALUES].view(by_patch.shape)  # (n, GRID, GRID, 3, PATCH, PATCH)
        values.copy_(by_patch).sub_(128).mul_(1 / 64)

        stream = self.positions.repeat(len(images), 1, 1)
        update = self.patches(patches)
        for block in self.blocks:
            stream, update = block(stream, update, count if block is self.blocks[-1] else TOKENS)
        return layer_norm(stream + update, stream.shape[-1:], self.norm.weight, self.norm.bias, EPSILON)


def resample_positions(positions: Tensor) -> Tensor:
    """(1, side², d) to (1, GRID², d), as Meta's model does it. timm's antialiasing would move features by 5%."""
    side = round(positions.shape[1] ** 0.5)
    if side == GRID:
        return positions
    grid = positions.unflatten(1, (side, side)).permute(0, 3, 1, 2)  # (1, d, side, side)
    resampled = interpolate(grid, scale_factor=(GRID + POSITION_OFFSET) / side, mode="bicubic")
    return resampled.flatten(2).transpose(1, 2)


def _after_norm(weights: Weights, norm: str, layer: str, dtype: torch.dtype) -> Linear:
    """W (gain · x + shift) + b = (W · gain) x + (W shift + b)."""
    weight, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
    gain, shift = weights[f"{norm}.weight"], weights[f"{norm}.bias"]
    return Linear(weight * gain, bias + weight @ shift, dtype)


def _before_scale(weights: Weights, layer: str, layer_scale: str, dtype: torch.dtype) -> Linear:
    """gain · (W x + b) = (gain · W) x + gain · b."""
    gain = weights[f"{layer_scale}.gamma"]
    return Linear(weights[f"{layer}.weight"] * gain[:, None], weights[f"{layer}.bias"] * gain, dtype)
