"""The Inception-v3 network of FID (Heusel et al. 2017), from torch-fidelity, arranged for inference.

torch-fidelity is slow to import, so that waits until the network is asked for.
"""

import io
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from gpucopy.backbones import weights as weight_files
from gpucopy.backbones.base import Backbone, Request
from gpucopy.errors import InputError

SIZE = 299


def prepare(images: Tensor) -> Tensor:
    """uint8 (n, 3, h, w) to float32 (n, 3, 299, 299) in [−1, 1). FID is defined with TensorFlow 1's resize."""
    from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x

    resized = interpolate_bilinear_2d_like_tensorflow1x(images.float(), size=(SIZE, SIZE), align_corners=False)
    return (resized - 128) / 128


class Inception(Backbone):
    """The features are the 2,048 averages before the classifier."""

    input_size = (SIZE, SIZE)
    has_logits = True
    classifier: Tensor  # (1008, 2048)

    def __init__(self, request: Request) -> None:
        from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

        super().__init__(request)
        self.compute_dtype = request.dtype()
        with weight_files.loading(request, URL_INCEPTION_V3):
            if request.weights:
                weights = weight_files.read(request.weights)
            else:
                weights = torch.hub.load_state_dict_from_url(URL_INCEPTION_V3, map_location="cpu", weights_only=True)
            *layers, _pool, _classifier = _fused_network(weights).children()
        self.weights_digest = weight_files.digest(weights)

        # In bfloat16 the second convolution alone would move the features by 6%, three times as far as all the rest.
        float32_layers = 2 if self.compute_dtype == torch.bfloat16 else 0
        self.stem = nn.Sequential(*layers[:float32_layers])
        self.layers = nn.Sequential(*layers[float32_layers:]).to(self.compute_dtype)
        self.to(memory_format=torch.channels_last)
        self.register_buffer("classifier", weights["fc.weight"].float(), persistent=False)

    def resizer(self) -> Callable[[Tensor], Tensor]:
        return prepare

    def forward(self, images: Tensor) -> Tensor:
        maps = self.stem(images.contiguous(memory_format=torch.channels_last))
        maps = self.layers(maps.to(self.compute_dtype))  # (n, 2048, 8, 8)
        return maps.mean((2, 3), dtype=torch.float32)

    def logits(self, features: Tensor) -> Tensor:
        """Without the classifier's bias, as in torch-fidelity's Inception Score."""
        if features.ndim != 2 or features.shape[1] != self.classifier.shape[1]:
            raise InputError(f"logits need Inception's features, of shape (n, 2048), not {tuple(features.shape)}")
        return features.float() @ self.classifier.to(features.device).T


def _fused_network(weights: weight_files.Weights) -> nn.Module:
    """torch-fidelity's network, with each batch normalisation folded into its convolution."""
    from torch_fidelity.feature_extractor_inceptionv3 import BasicConv2d, FeatureExtractorInceptionV3

    # torch-fidelity unpickles whatever it is given, so it gets only tensors that were loaded safely.
    safe_file = io.BytesIO()
    torch.save(weights, safe_file)
    safe_file.seek(0)
    network = FeatureExtractorInceptionV3("inception", ["2048"], feature_extractor_weights_path=safe_file)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, BasicConv2d):
                setattr(parent, name, nn.Sequential(fuse_conv_bn_eval(child.conv, child.bn), nn.ReLU(inplace=True)))
    return network
