"""torch-fidelity's FID Inception network, arranged for inference."""

import io

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, BasicConv2d, FeatureExtractorInceptionV3
from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x

SIZE = 299


def download() -> dict[str, Tensor]:
    return torch.hub.load_state_dict_from_url(URL_INCEPTION_V3, map_location="cpu", weights_only=True)


def prepare(images: Tensor) -> Tensor:
    """FID is defined with TensorFlow 1's bilinear resize."""
    resized = interpolate_bilinear_2d_like_tensorflow1x(images.float(), size=(SIZE, SIZE), align_corners=False)
    return (resized - 128) / 128


class Inception(nn.Module):
    """Prepared images to the 2,048 pooled features."""

    def __init__(self, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        # torch-fidelity unpickles whatever it is given, so it gets only tensors that were loaded safely.
        safe = io.BytesIO()
        torch.save(weights, safe)
        safe.seek(0)
        whole = FeatureExtractorInceptionV3("inception", ["2048"], feature_extractor_weights_path=safe)
        for parent in list(whole.modules()):
            for name, child in parent.named_children():
                if isinstance(child, BasicConv2d):
                    setattr(parent, name, nn.Sequential(fuse_conv_bn_eval(child.conv, child.bn), nn.ReLU(inplace=True)))
        *layers, _pool, _classifier = whole.children()
        # In bfloat16 the second convolution alone would move the features by 6%, three times as far as all the rest.
        exact = 2 if dtype == torch.bfloat16 else 0
        self.stem, self.layers, self.dtype = nn.Sequential(*layers[:exact]), nn.Sequential(*layers[exact:]), dtype
        self.layers.to(dtype)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.stem(images.contiguous(memory_format=torch.channels_last))
        return self.layers(maps.to(self.dtype)).mean((2, 3), dtype=torch.float32)
