"""No network at all: an image's features are the values of its thumbnail."""

from torch import Tensor

from gpucopy.backbones.base import Backbone, Request
from gpucopy.errors import InputError
from gpucopy.resize import THUMBNAIL


class Pixels(Backbone):
    input_size = (THUMBNAIL, THUMBNAIL)
    batch_size = 512
    features_are_thumbnails = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if request.weights:
            raise InputError("weights apply to named networks, not to 'pixels' or your own module")

    def forward(self, images: Tensor) -> Tensor:
        return images.flatten(1).float().mul_(1 / 255)
