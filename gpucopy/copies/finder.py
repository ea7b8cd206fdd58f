"""What every way of finding candidates has in common. retrieval.py lists them."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from gpucopy.copies.images import ImageSet

NONE = -1  # in a table of candidates, a place that holds none


class Finder(ABC):
    """Indexes a set of real images once, and then proposes candidates among them for any queries.

    All candidates compete by the correlation of their thumbnails, and the winners are verified. The real images may
    be divided among ranks, which all call `find` with the same queries.
    """

    count: int  # how many candidates to propose
    always_verified = 0  # how many of them are verified whatever their thumbnails say, as a crop needs
    for_samples_only = False  # too costly for comparing every real image with the others

    def __init__(self, images: ImageSet, backend: str, device: torch.device) -> None:
        self.images, self.backend, self.device = images, backend, device

    @staticmethod
    @abstractmethod
    def applies_to(images: ImageSet) -> bool:
        """Whether a set holds what this finder needs. It is used if both the real images and the queries do."""

    @abstractmethod
    def find(self, queries: ImageSet, count: int) -> Tensor:
        """int64 (queries, up to count), on the device: rows of the real images, best first, or NONE."""


def first_distinct(candidates: Tensor, count: int) -> Tensor:
    """The first `count` different candidates of each row, in their order. NONE fills the places that are left."""
    ordered, order = candidates.sort(dim=1, stable=True)
    is_repeat = torch.zeros_like(candidates, dtype=torch.bool)
    is_repeat.scatter_(1, order[:, 1:], ordered[:, 1:] == ordered[:, :-1])
    distinct = candidates.masked_fill(is_repeat, NONE)
    gaps_last = (distinct == NONE).to(torch.uint8).argsort(dim=1, stable=True)
    return distinct.gather(1, gaps_last[:, :count])
