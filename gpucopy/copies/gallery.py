"""A set of real images, indexed once, and the matches of any queries in it."""

import dataclasses
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from gpucopy.copies.finder import NONE, Finder, first_distinct
from gpucopy.copies.images import ImageSet
from gpucopy.copies.pairs import Grade, Pairs
from gpucopy.copies.repeats import first_equal_rows
from gpucopy.copies.retrieval import FINDERS
from gpucopy.copies.scores import NEIGHBOURS, Ranking, duplicate_score, intrinsic_dimension, local_scale
from gpucopy.copies.small_pairs import NEAR_MISMATCH
from gpucopy.copies.thumbnails import centre_window, shifted_distances
from gpucopy.copies.verification import verify
from gpucopy.distributed.sharded import Sharded
from gpucopy.hardware import exact_math, tiling
from gpucopy.randomness import seeded_sample
from gpucopy.search import Neighbours
from gpucopy.search.merging import ShardedIndex

MANY_REPEATS = 0.05  # the share of exact repeats above which leaving them out is worth a copy of the set
RELATED = 0.63  # thumbnails that are farther apart than this, with r under 0.6, are not worth aligning
OUTSTANDING = 0.3  # a score that no honest sample of CIFAR-10 or MNIST was seen to reach
PANEL = 32  # images that every part is looked for in, to tell whether it is common
PROBES = 256  # images that measure the usual local scale, and the dimension


@dataclass(frozen=True)
class Matches:
    rankings: dict[str, Ranking]  # by view: "pixels", "features" or both
    pairs: Pairs  # those that were found to have something in common


class Gallery:
    """Results name a real image by its owner: the first image that it repeats or is a rendering of, or else itself.

    `owners` gives, for each row of `images`, the row that it is another rendering of. If the images are divided
    among ranks, all make the same calls and get the same results. The queries are then whole, or divided too.
    """

    @exact_math()
    def __init__(self, images: ImageSet, backend: str, device: torch.device, owners: Tensor | None = None) -> None:
        self.backend, self.device = backend, device
        rows = torch.arange(len(images), device=device)
        first_equal = first_equal_rows(images.main_table, device)
        owners = rows if owners is None else owners.to(device)
        # Transparent images can be equal on white and yet differ, as white logos do.
        has_other_renderings = torch.isin(owners, owners[owners != rows])
        first_equal = torch.where(has_other_renderings, rows, first_equal)
        self.owner_of_row = owners[first_equal]

        distinct = rows[first_equal == rows]
        has_many_repeats = len(distinct) < (1 - MANY_REPEATS) * len(rows)
        self._indexed = images[distinct] if has_many_repeats else images
        self._owners = self.owner_of_row[distinct] if has_many_repeats else self.owner_of_row
        features = self._indexed.features
        self.feature_index = None if features is None else ShardedIndex(features, backend, device)
        self._finders: dict[type[Finder], Finder] = {}

    @exact_math()
    def match(self, queries: ImageSet, thorough: bool = False, own: Tensor | None = None) -> Matches:
        """With `thorough`, parts of pictures are looked for too. No query matches the owner that `own` gives for it."""
        neighbours, proposed = self._retrieve(queries, thorough, own)
        rankings = {
            view: Ranking.of(Neighbours(distances, self._owners_of(rows)), self._usual_scale(view))
            for view, (distances, rows) in neighbours.items()
        }
        if "pixels" not in neighbours:
            return Matches(rankings, self._duplicates_by_features(rankings["features"]))
        pairs = verify(queries, self._indexed, *self._candidates(queries, neighbours, proposed, thorough))
        pairs = dataclasses.replace(pairs, sources=self._owners_of(pairs.sources))
        return Matches(rankings, _with_outstanding_pairs_promoted(pairs, rankings["pixels"]))

    @functools.cached_property
    def dimension(self) -> float:
        """The intrinsic dimension of the features."""
        return intrinsic_dimension(self._probes["features"].distances)

    @property
    def duplicate_threshold(self) -> float:
        """The highest score that a near-duplicate may have."""
        return duplicate_score(self.dimension) if self._indexed.thumbnails is None else NEAR_MISMATCH

    def _retrieve(
        self, queries: ImageSet, thorough: bool, own: Tensor | None
    ) -> tuple[dict[str, Neighbours], list[Tensor]]:
        """The nearest rows in each view, and the rows that finders want verified whatever their distance."""
        spare = 0 if own is None else 1
        neighbours = {}
        if self.feature_index and queries.features is not None:
            found = self.feature_index.search(queries.features, NEIGHBOURS + spare)
            neighbours["features"] = _closest(found.distances, self._without(found.indices, own))
        if self._indexed.thumbnails is None or queries.thumbnails is None:
            return neighbours, []

        proposed, competing = [], [found.indices for found in neighbours.values()]
        for finder in self._finders_for(queries, thorough):
            rows = self._without(finder.find(queries, finder.count + spare), own)
            proposed.append(rows[:, : finder.always_verified])
            if not finder.for_samples_only:  # a sample's score must come about as a real image's does
                competing.append(rows)
        return {"pixels": self._closest_thumbnails(queries, torch.cat(competing, dim=1))} | neighbours, proposed

    def _finders_for(self, queries: ImageSet, thorough: bool) -> list[Finder]:
        kinds = [kind for kind in FINDERS if kind.applies_to(queries) and kind.applies_to(self._indexed)]
        kinds = [kind for kind in kinds if thorough or not kind.for_samples_only]
        for kind in kinds:
            if kind not in self._finders:
                self._finders[kind] = kind(self._indexed, self.backend, self.device)
        return [self._finders[kind] for kind in kinds]

    @functools.cached_property
    def _centre_windows(self) -> Sharded:
        return self._indexed.describe_thumbnails(centre_window, self.device)

    def _closest_thumbnails(self, queries: ImageSet, candidates: Tensor) -> Neighbours:
        candidates = first_distinct(candidates.sort(dim=1).values, candidates.shape[1])  # ties go to the lower row
        ranks = self._indexed.ranks
        all_rows = torch.arange(len(queries), device=self.device)
        distances = torch.zeros_like(candidates, dtype=torch.float32)
        for block in ranks.share_blocks(len(queries), tiling(self.device).matched):
            ours = queries.small_luminance(all_rows[block])
            theirs = self._centre_windows.take(candidates[block].clamp(min=0).flatten()).to(self.device)
            if len(ours):
                distances[block] = shifted_distances(ours, theirs.unflatten(0, (len(ours), -1)))
        return _closest(ranks.sum(distances).double(), candidates)  # each rank filled in its own blocks

    def _candidates(
        self, queries: ImageSet, neighbours: dict[str, Neighbours], proposed: list[Tensor], thorough: bool
    ) -> tuple[Tensor, Tensor]:
        """Two tables (m, c): the rows to verify, and further ones that can show a shared part to be common."""
        rows = {view: found.indices for view, found in neighbours.items()}
        reserves = torch.cat(list(rows.values()), dim=1)
        if thorough:  # a mark that many images carry need not be on the nearest ones
            panel = seeded_sample(len(self._indexed), PANEL, seed=0).to(self.device)
            reserves = torch.cat([reserves, panel.expand(len(queries), -1)], dim=1)
        # A query can show a crop or a part of a large image, and then their thumbnails differ.
        are_large = self._indexed.has("luminance")
        if not are_large:
            rows["pixels"] = rows["pixels"].masked_fill(neighbours["pixels"].distances > RELATED, NONE)
        nearest_verified = 3 if thorough and are_large else 1
        chosen = torch.cat([each[:, :nearest_verified] for each in rows.values()] + proposed, dim=1)
        return first_distinct(chosen, chosen.shape[1]), reserves

    def _duplicates_by_features(self, ranking: Ranking) -> Pairs:
        scores = ranking.all_scores
        queries, ranks = (scores <= duplicate_score(self.dimension)).nonzero(as_tuple=True)
        return Pairs.unaligned(queries, ranking.sources[queries, ranks], scores[queries, ranks])

    @functools.cached_property
    @exact_math()
    def _probes(self) -> dict[str, Neighbours]:
        """The neighbours of some of the gallery's own images."""
        rows = seeded_sample(len(self._indexed), PROBES, seed=0).to(self.device)
        return self._retrieve(self._indexed[rows], thorough=False, own=self._owners[rows])[0]

    def _usual_scale(self, view: str) -> float:
        local_scales = local_scale(self._probes[view].distances)
        return float(local_scales.sort().values[len(local_scales) // 2])

    def _without(self, rows: Tensor, own: Tensor | None) -> Tensor:
        return rows if own is None else rows.masked_fill(self._owners[rows] == own[:, None], NONE)

    def _owners_of(self, rows: Tensor) -> Tensor:
        return self._owners[rows].masked_fill(rows == NONE, NONE)


def _with_outstanding_pairs_promoted(pairs: Pairs, ranking: Ranking) -> Pairs:
    """A near-duplicate is a copy after all if no other real image comes near it. That never demotes a pair."""
    is_nearest = ranking.sources[pairs.queries, 0] == pairs.sources
    stands_out = is_nearest & (ranking.scores[pairs.queries] <= OUTSTANDING)
    is_promoted = stands_out & (pairs.grades == Grade.NEAR_DUPLICATE)
    return dataclasses.replace(pairs, grades=pairs.grades.masked_fill(is_promoted, Grade.WHOLE))


def _closest(distances: Tensor, rows: Tensor) -> Neighbours:
    distances, order = distances.masked_fill(rows == NONE, torch.inf).sort(dim=1, stable=True)
    return Neighbours(distances[:, :NEIGHBOURS], rows.gather(1, order[:, :NEIGHBOURS]))
