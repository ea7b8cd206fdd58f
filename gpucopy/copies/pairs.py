"""What comparing pairs of images gives."""

import enum
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

PLACES = 24  # a region is a mask of this many places along each side

Kind = Literal["whole", "partial", "likely"]


class Grade(enum.IntEnum):
    UNRELATED = 0
    NEAR_DUPLICATE = 1  # a duplicate if both images are real, but too loose a match to accuse a generator
    LIKELY = 2  # a copy by its scores, which no pictures have confirmed
    PARTIAL = 3
    WHOLE = 4


@dataclass(frozen=True)
class Pairs:
    """One pair in each row of every tensor."""

    queries: Tensor
    sources: Tensor
    grades: Tensor
    mismatches: Tensor  # 0 if the aligned images are identical, near 1 if they are unrelated
    transforms: Tensor  # (pairs, 3, 3), from the query to the source
    regions: Tensor  # bool (pairs, 24, 24): the part of the query's frame that shows the source

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, rows: Tensor) -> "Pairs":
        return Pairs(*(column[rows] for column in vars(self).values()))

    @classmethod
    def unaligned(cls, queries: Tensor, sources: Tensor, scores: Tensor, grade: Grade = Grade.LIKELY) -> "Pairs":
        count, device = len(queries), queries.device
        identities = torch.eye(3, dtype=torch.float32, device=device).expand(count, 3, 3)
        no_regions = torch.zeros((count, PLACES, PLACES), dtype=torch.bool, device=device)
        return cls(queries, sources, torch.full_like(queries, grade), scores.float(), identities, no_regions)

    @classmethod
    def join(cls, parts: list["Pairs"], device: torch.device) -> "Pairs":
        empty = torch.empty(0, dtype=torch.int64, device=device)
        columns = (vars(part).values() for part in [cls.unaligned(empty, empty, empty), *parts])
        return cls(*map(torch.cat, zip(*columns, strict=True)))

    @property
    def areas(self) -> Tensor:
        return self.regions.flatten(1).sum(1).double() / PLACES**2

    def best_of_each_query(self) -> "Pairs":
        """The highest grade, and then the largest and closest match. Sorted by query."""
        is_whole = (self.grades != Grade.PARTIAL) & (self.grades != Grade.UNRELATED)
        is_mirrored = torch.linalg.det(self.transforms) < 0  # it settles a tie with the mirror image of the source
        merit = self.areas - is_whole * self.mismatches.double() - 0.02 * is_mirrored
        # The merit lies between −1.5 and 1, so the grade always decides first.
        return self[highest_of_each(self.queries, 4 * self.grades + merit, 1)]

    def duplicates(self) -> "Pairs":
        """The pairs that are one picture as a whole."""
        return self[(self.grades != Grade.UNRELATED) & (self.grades != Grade.PARTIAL)]


def highest_of_each(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """The positions of each group's `count` highest values, sorted by group. Ties go to the earlier position."""
    by_value = values.argsort(descending=True, stable=True)
    sorted_groups, by_group = groups[by_value].sort(stable=True)
    rank_in_group = torch.arange(len(groups), device=groups.device) - torch.searchsorted(sorted_groups, sorted_groups)
    return by_value[by_group][rank_in_group < count]
