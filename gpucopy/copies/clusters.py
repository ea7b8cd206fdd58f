"""Groups the duplicates within a set. Every member of a cluster is verified against the one image to keep.

Following links from image to image would merge unrelated ones: the first and last frames of a slow pan, or two
photographs that share a collage.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from gpucopy.copies.detector import Detector
from gpucopy.copies.gallery import Gallery
from gpucopy.copies.pairs import Pairs
from gpucopy.copies.verification import verify
from gpucopy.hardware import exact_math

CROP = 0.9  # an image that shows less than this share of a duplicate's area is a crop of it
SHARED = 0.1  # the share of its part of the kept image that a member must have in common with all other members

Links = dict[tuple[int, int], np.ndarray]  # the transform from one row to a duplicate of it, in both directions


class Box(NamedTuple):
    """A part of the kept image, between two corners (x, y)."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def shown_by(cls, transform: np.ndarray) -> "Box":
        centre, reach = transform[:2, 2], np.abs(transform[:2, :2]).sum(1)
        return cls(centre - reach, centre + reach)

    def __and__(self, other: "Box") -> "Box":
        return Box(np.maximum(self.low, other.low), np.minimum(self.high, other.high))

    @property
    def area(self) -> float:
        return float((self.high - self.low).clip(min=0).prod())


@exact_math()
def find_clusters(detector: Detector, count: int) -> list[list[int]]:
    """The clusters among the detector's `count` training images, largest first. In each, the keeper comes first."""
    links = _link_all(detector)
    clusters = _split_around_keepers(detector, links)
    keeper_of = {member: keeper for keeper, members in clusters.items() for member in members}

    owners = detector.gallery.owner_of_row[:count].cpu()
    repeats = (owners != torch.arange(count)).nonzero()[:, 0]
    for row, owner in zip(repeats.tolist(), owners[repeats].tolist(), strict=True):
        clusters.setdefault(keeper_of.get(owner, owner), []).append(row)
    listed = [[keeper, *sorted(members)] for keeper, members in clusters.items() if members]
    return sorted(listed, key=lambda cluster: (-len(cluster), cluster[0]))


def _links_of(pairs: Pairs, query_rows: Tensor, source_rows: Tensor | None = None) -> Links:
    found = pairs.duplicates()
    queries = query_rows[found.queries].tolist()
    sources = (found.sources if source_rows is None else source_rows[found.sources]).tolist()
    transforms = found.transforms.cpu().numpy()
    forward = dict(zip(zip(queries, sources, strict=True), transforms, strict=True))
    return dict(zip(zip(sources, queries, strict=True), np.linalg.pinv(transforms), strict=True)) | forward


def _components(links: Links) -> list[list[int]]:
    if not links:
        return []
    rows, ends = np.unique(np.array(list(links)), return_inverse=True)
    graph = coo_array((np.ones(len(links)), tuple(ends.reshape(-1, 2).T)), shape=(len(rows), len(rows)))
    members = collections.defaultdict(list)
    for row, label in zip(rows.tolist(), connected_components(graph, directed=False)[1], strict=True):
        members[label].append(row)
    return list(members.values())


def _link_all(detector: Detector) -> Links:
    """Each image is verified only against its nearest, which leaves a large cluster in pieces. Those are then linked
    through one image of each, as in Borůvka's algorithm."""
    links = _links_of(detector.within_train.pairs, detector.distinct_rows)
    while detector.train.thumbnails is not None and len(pieces := _components(links)) > 1:
        rows = torch.tensor([piece[0] for piece in pieces], device=detector.device)
        images = detector.train[rows]
        gallery = Gallery(images, detector.backend, detector.device)
        joining = _links_of(gallery.match(images, own=gallery.owner_of_row).pairs, rows, rows)
        if not joining:
            break
        links |= joining
    return links


def _split_around_keepers(detector: Detector, links: Links) -> dict[int, list[int]]:
    """Each keeper's members. All components advance together, so that their pairs are verified in one batch."""
    neighbours = collections.defaultdict(list)
    for row, other in sorted(links):
        neighbours[row].append(other)
    preference = _preference(detector, links)
    queues = [iter(sorted(rows, key=preference)) for rows in _components(links)]

    clusters: dict[int, list[int]] = {}
    taken: set[int] = set()
    while queues:
        next_keepers = [(queue, next((row for row in queue if row not in taken), None)) for queue in queues]
        queues = [queue for queue, keeper in next_keepers if keeper is not None]
        keepers = [keeper for _, keeper in next_keepers if keeper is not None]
        taken.update(keepers)
        clusters |= _grow(detector, keepers, links, neighbours, taken)
    return clusters


def _preference(detector: Detector, links: Links) -> Callable[[int], tuple[bool, int, int]]:
    """A sort key for the image to keep: one that is not a crop, with the most pixels, and then the first."""
    crops = {row for (row, _), transform in links.items() if abs(np.linalg.det(transform)) < CROP}
    sizes = None if detector.train.sizes is None else detector.train.sizes.numpy()
    return lambda row: (row in crops, 0 if sizes is None else -int(sizes[row].prod()), row)


def _grow(
    detector: Detector, keepers: list[int], links: Links, neighbours: dict[int, list[int]], taken: set[int]
) -> dict[int, list[int]]:
    """Go outward from each keeper along the links, for as long as the images are duplicates of the keeper itself."""
    members: dict[int, list[int]] = {keeper: [] for keeper in keepers}
    common = dict.fromkeys(keepers, Box.shown_by(np.eye(3)))
    frontier = {row: keeper for keeper in keepers for row in neighbours[keeper] if row not in taken}
    tried: set[int] = set()
    while frontier:
        tried.update(frontier)
        confirmed = _confirm(detector, [pair for pair in frontier.items() if pair not in links])
        following: dict[int, int] = {}
        for row, keeper in frontier.items():
            transform = links.get((row, keeper), confirmed.get((row, keeper)))
            if transform is None:
                continue
            shown = Box.shown_by(transform)
            if (shown & common[keeper]).area < SHARED * min(shown.area, common[keeper].area):
                continue
            common[keeper] &= shown
            members[keeper].append(row)
            taken.add(row)
            following |= {other: keeper for other in neighbours[row] if other not in taken and other not in tried}
        frontier = following
    return members


def _confirm(detector: Detector, pairs: list[tuple[int, int]]) -> Links:
    if not pairs or detector.train.thumbnails is None:
        return {}
    rows, keepers = torch.tensor(pairs, device=detector.device).unbind(1)
    return _links_of(verify(detector.train[rows], detector.train, keepers[:, None]), rows)
