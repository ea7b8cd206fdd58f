"""Find out whether an image generator copies its training data, how much, and which images."""

from typing import TYPE_CHECKING

import lazy_loader

__version__ = "0.2.0"

# The API is listed in __init__.pyi. Names load on first use, so that `gpucopy --help` need not import torch.
if not TYPE_CHECKING:
    __getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
