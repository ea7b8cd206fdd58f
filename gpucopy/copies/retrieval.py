"""Ways of finding the real images that a query may copy. To add one, write a `Finder` and list it in FINDERS."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gpucopy.copies.finder import NONE, Finder, first_distinct
from gpucopy.copies.images import ImageSet
from gpucopy.copies.thumbnails import colours, layout, quadrants, spectrum
from gpucopy.search import Index, Neighbours
from gpucopy.search.merging import ShardedIndex, merge_ranks, no_neighbours


class _ThumbnailFinder(Finder):
    """Nearest neighbours by a descriptor of the thumbnail."""

    describe: Callable[[Tensor], Tensor]

    def __init__(self, images: ImageSet, backend: str, device: torch.device) -> None:
        super().__init__(images, backend, device)
        self.index = ShardedIndex(images.describe_thumbnails(self.describe, device), backend, device)

    @staticmethod
    def applies_to(images: ImageSet) -> bool:
        return images.thumbnails is not None

    def descriptors(self, queries: ImageSet) -> Tensor:
        return queries.describe_thumbnails(self.describe, self.device).whole()


class SpectrumFinder(_ThumbnailFinder):
    """Finds shifted and mirrored copies."""

    count = 10
    describe = staticmethod(spectrum)

    def find(self, queries: ImageSet, count: int) -> Tensor:
        return self.index.search(self.descriptors(queries), count).indices


class LayoutFinder(_ThumbnailFinder):
    """Finds noisy, blurred and mirrored copies."""

    count = 10
    describe = staticmethod(layout)

    def find(self, queries: ImageSet, count: int) -> Tensor:
        sketches = self.descriptors(queries).unflatten(1, (8, 8))
        both_ways = torch.stack([sketches, sketches.flip(2)], dim=1)
        found = self.index.search(both_ways.view(-1, 64), (count + 1) // 2).indices
        return found.unflatten(0, (-1, 2)).mT.flatten(1)


class QuarterTurnFinder(_ThumbnailFinder):
    """Finds copies that are turned by 90°, 180° or 270°, as when a trainer ignores a photograph's EXIF rotation."""

    count, always_verified, for_samples_only = 1, 1, True
    describe = staticmethod(layout)
    FARTHEST = 0.45  # between unit vectors, a correlation of 0.9

    def find(self, queries: ImageSet, count: int) -> Tensor:
        sketches = self.descriptors(queries).unflatten(1, (8, 8))
        turned = [each.rot90(turns, (1, 2)) for each in (sketches, sketches.flip(2)) for turns in (1, 2, 3)]
        found = self.index.search(torch.stack(turned, dim=1).view(-1, 64), 1)
        distances, best = found.distances.view(len(queries), -1).min(1, keepdim=True)
        return found.indices.view(len(queries), -1).gather(1, best).masked_fill(distances > self.FARTHEST, NONE)


class ColourFinder(_ThumbnailFinder):
    """Finds exact copies of plain pictures, many of which have the same luminance but for its contrast."""

    count, always_verified, for_samples_only = 1, 1, True
    describe = staticmethod(colours)
    FARTHEST = 14.0  # two grey levels in each block and channel

    def find(self, queries: ImageSet, count: int) -> Tensor:
        found = self.index.search(self.descriptors(queries), count)
        return found.indices.masked_fill(found.distances > self.FARTHEST, NONE)


class QuadrantFinder(_ThumbnailFinder):
    """Finds a part that stayed in its place, such as a reused background, whatever the backbone makes of it."""

    count, always_verified, for_samples_only = 2, 2, True
    describe = staticmethod(quadrants)

    @staticmethod
    def applies_to(images: ImageSet) -> bool:
        return images.has("luminance")  # only large images can be verified in part

    def find(self, queries: ImageSet, count: int) -> Tensor:
        sketches = self.descriptors(queries)
        found = self.index.search(sketches, 1)
        # A flat quarter's sketch is short, and so it is near every other flat one.
        distances = found.distances[:, 0] + 2 * (1 - sketches.norm(dim=1).to(self.device))
        closest_first = distances.view(-1, 4).argsort(dim=1, stable=True)
        return first_distinct((found.indices // 4).view(-1, 4).gather(1, closest_first), count)


class RegionFinder(Finder):
    """Finds crops and pasted parts, by the mean patch token of each of 3 × 3 regions.

    A region of the query votes for an image by how much nearer that image's best region is than its other neighbours.
    """

    count, always_verified, for_samples_only = 16, 16, True
    NEIGHBOURS = 16  # of each region
    IMAGES_AT_ONCE = 2**14  # their regions take 150 MB as float32

    @staticmethod
    def applies_to(images: ImageSet) -> bool:
        return images.has("regions")

    def find(self, queries: ImageSet, count: int) -> Tensor:
        asking = self._large_rows(queries)
        candidates = torch.full((len(queries), count), NONE, device=self.device)
        if len(asking) and len(self._large_rows(self.images)):
            distances, rows = self._nearest_regions(_unit_rows(queries.detail("regions", asking)))
            votes = (distances[:, -1:] - distances).view(len(asking), -1)
            by_vote = rows.view(len(asking), -1).gather(1, votes.argsort(dim=1, descending=True, stable=True))
            best = first_distinct(by_vote, count)
            candidates[asking, : best.shape[1]] = best
        return candidates

    def _large_rows(self, images: ImageSet) -> Tensor:
        rows = torch.arange(len(images), device=self.device)
        return rows[images.are_large(rows)]

    def _nearest_regions(self, regions: Tensor) -> Neighbours:
        """For each region, the nearest regions' distances and images. Each rank searches the regions that it holds."""
        table, detail_rows = self.images.details["regions"], self.images.detail_rows
        assert detail_rows is not None
        large = self._large_rows(self.images).cpu()
        own = large[table.holds(detail_rows[large])]
        regions_each = table.own.shape[1]
        count = min(self.NEIGHBOURS, regions_each * len(large))

        distances, images = no_neighbours(len(regions), count, self.device)
        for rows in own.split(self.IMAGES_AT_ONCE) if len(own) else ():
            database = _unit_rows(table.take_own(detail_rows[rows]).to(self.device))
            found = Index(database, self.backend, self.device).search(regions, min(count, len(database)))
            owners = rows.to(self.device)[found.indices // regions_each]
            distances, order = torch.cat([distances, found.distances], dim=1).sort(dim=1, stable=True)
            images = torch.cat([images, owners], dim=1).gather(1, order[:, :count])
            distances = distances[:, :count]
        return merge_ranks(Neighbours(distances, images), table.ranks)


def _unit_rows(regions: Tensor) -> Tensor:
    """(n, 9, d) to float32 (9 n, d) of unit length."""
    return normalize(regions.float(), dim=2).flatten(0, 1)


# The backbone's nearest neighbours are candidates too. The gallery finds those itself, as they also give scores.
FINDERS: list[type[Finder]] = [
    SpectrumFinder,
    LayoutFinder,
    QuarterTurnFinder,
    ColourFinder,
    QuadrantFinder,
    RegionFinder,
]
