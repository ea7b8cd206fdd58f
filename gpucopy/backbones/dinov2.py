"""DINOv2's tokens at 224 × 224, computed from timm's or Meta's weights with as few passes as possible."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm, linear, scaled_dot_product_attention

from gpucopy.hardware import runs_numba, runs_triton

SIZE, PATCH, HEAD, EPSILON = 224, 14, 64, 1e-6
GRID = SIZE // PATCH
TOKENS = 1 + GRID**2
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Weights = dict[str, Tensor]


class Affine(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("weight", weight.to(dtype))
        self.register_buffer("bias", bias.to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def then_attend(self, x: Tensor, count: int) -> Tensor:
        """The results of the first `count` tokens."""
        queries, keys, values = self(x).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        return scaled_dot_product_attention(queries[:, :, :count], keys, values).transpose(1, 2).flatten(2)

    def then_gelu(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32 or not x.is_cuda:
            return torch.ops.aten.gelu_(self(x))  # in place: a second buffer of this size costs a CPU 6%
        # cuBLAS fuses GELU's tanh form into the product; it differs by about one float16 rounding.
        fused = torch._addmm_activation(self.bias, x.flatten(0, 1), self.weight.T, use_gelu=True)
        return fused.unflatten(0, x.shape[:2])


class Int16Affine(Affine):
    """float32 in and out. Moved off an x86 CPU, it is float32 throughout."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__(weight, bias, torch.float32)
        self._round_weights()
        self.register_load_state_dict_post_hook(Int16Affine._round_weights)

    def _round_weights(self, *_: object) -> None:
        from gpucopy.backbones.x86.layer import Layer

        self._layer = Layer(self.weight.cpu(), self.bias.cpu())

    def forward(self, x: Tensor) -> Tensor:
        return self._layer(x) if runs_numba(x.device) else super().forward(x)

    def then_attend(self, x: Tensor, count: int) -> Tensor:
        if not runs_numba(x.device):
            return super().then_attend(x, count)
        from gpucopy.backbones.x86.attention import attend

        return attend(self(x).unflatten(2, (3, -1, HEAD)), count).flatten(2)


def _linear(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Affine:
    return Int16Affine(weight, bias) if dtype == torch.int16 else Affine(weight, bias, dtype)


def _after_norm(weights: Weights, norm: str, layer: str, dtype: torch.dtype) -> Affine:
    """A linear layer with the preceding norm's gain and shift folded in."""
    weight = weights[f"{layer}.weight"]
    bias = weights[f"{layer}.bias"] + weight @ weights[f"{norm}.bias"]
    return _linear(weight * weights[f"{norm}.weight"], bias, dtype)


def _before_scale(weights: Weights, layer: str, scale: str, dtype: torch.dtype) -> Affine:
    gain = weights[f"{scale}.gamma"]
    return _linear(weights[f"{layer}.weight"] * gain[:, None], weights[f"{layer}.bias"] * gain, dtype)


def add_and_norm(stream: Tensor, update: Tensor) -> Tensor:
    """Add `update` to the float32 stream in place, and return the stream normalised, in the update's type."""
    if runs_triton(stream.device):
        from gpucopy.backbones import kernels

        return kernels.add_and_norm(stream, update, EPSILON)
    return layer_norm(stream.add_(update), stream.shape[-1:], eps=EPSILON).to(update.dtype)


class Block(nn.Module):
    def __init__(self, weights: Weights, name: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.qkv = _after_norm(weights, f"{name}.norm1", f"{name}.attn.qkv", dtype)
        self.project = _before_scale(weights, f"{name}.attn.proj", f"{name}.ls1", dtype)
        self.expand = _after_norm(weights, f"{name}.norm2", f"{name}.mlp.fc1", dtype)
        self.contract = _before_scale(weights, f"{name}.mlp.fc2", f"{name}.ls2", dtype)

    def forward(self, stream: Tensor, update: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Only the first `count` tokens are computed."""
        attended = self.qkv.then_attend(add_and_norm(stream, update), count)
        stream = stream[:, :count].contiguous()
        return stream, self.contract(self.expand.then_gelu(add_and_norm(stream, self.project(attended))))


class DinoV2(nn.Module):
    """uint8 (n, 3, 224, 224) to float32 (n, d)."""

    positions: Tensor

    def __init__(self, weights: Weights, depth: int, dtype: torch.dtype) -> None:
        super().__init__()
        weights = {name: tensor.float() for name, tensor in weights.items()}
        # ImageNet normalisation is folded into the patch layer, which then reads (byte − 128) / 64, exact in 16 bits.
        mean, std = (torch.tensor(values, dtype=torch.float32)[:, None, None] for values in (MEAN, STD))
        kernel = weights["patch_embed.proj.weight"] / std
        bias = weights["patch_embed.proj.bias"] + (kernel * (128 / 255 - mean)).sum((1, 2, 3))
        # Tensor cores want the 588 values of a patch padded to a multiple of 8, and int16 to one of 16.
        self.patches = _linear(nn.functional.pad(kernel.flatten(1) * (64 / 255), (0, 4)), torch.zeros_like(bias), dtype)
        first = weights["cls_token"] + weights["pos_embed"][:, :1]
        self.register_buffer("positions", torch.cat([first, _resample(weights["pos_embed"][:, 1:]) + bias], 1))
        self.blocks = nn.ModuleList(Block(weights, f"blocks.{number}", dtype) for number in range(depth))
        self.norm = Affine(weights["norm.weight"], weights["norm.bias"], torch.float32)

    def forward(self, images: Tensor) -> Tensor:
        return self.tokens(images, count=1)[:, 0]

    def tokens(self, images: Tensor, count: int = TOKENS) -> Tensor:
        """The last layer's first `count` tokens, float32 (n, count, d): the class token, then the patches by rows."""
        if isinstance(self.patches, Int16Affine) and runs_numba(images.device):
            from gpucopy.x86.threads import map_pieces

            return map_pieces(lambda piece: self._tokens(piece, count), images)
        return self._tokens(images, count)

    def _tokens(self, images: Tensor, count: int) -> Tensor:
        # The class token's row stays zero, so that it holds just its position.
        patches = images.new_zeros((len(images), TOKENS, 3 * PATCH**2 + 4), dtype=self.patches.weight.dtype)
        cut = images.reshape(-1, 3, GRID, PATCH, GRID, PATCH).permute(0, 2, 4, 1, 3, 5)
        patches[:, 1:, :-4].view(cut.shape).copy_(cut).sub_(128).mul_(1 / 64)
        stream, update = self.positions.repeat(len(images), 1, 1), self.patches(patches)
        for block in self.blocks:
            stream, update = block(stream, update, count if block is self.blocks[-1] else TOKENS)
        return layer_norm(stream + update, stream.shape[-1:], self.norm.weight, self.norm.bias, EPSILON)


def _resample(positions: Tensor) -> Tensor:
    """As Meta's model does it, offset of 0.1 included. timm's antialiasing would move features by 5%."""
    side = round(positions.shape[1] ** 0.5)
    if side == GRID:
        return positions
    grid = positions.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return interpolate(grid, scale_factor=(GRID + 0.1) / side, mode="bicubic").flatten(2).transpose(1, 2)
