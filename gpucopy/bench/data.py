"""A benchmark's real data, in the two forms needed: arrays for generators to alter, and a `Reference` to judge by."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpucopy.bench.moons import two_moons
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.opening import open_role
from gpucopy.errors import InputError
from gpucopy.evaluation.reference import Reference
from gpucopy.resize import frame
from gpucopy.search import Index
from gpucopy.settings import Settings
from gpucopy.sources.opening import open_source
from gpucopy.sources.reader import Reader
from gpucopy.stats.ct import CTReference
from gpucopy.stats.kmeans import assign, fit_centres
from gpucopy.stats.quality import QualityReference

BUILT_IN_TRAIN, BUILT_IN_HELDOUT = 500, 250  # the default sizes of built-in data
UNSEEN_MOONS = 400_000


def is_built_in(train: Any) -> bool:
    return isinstance(train, str) and train.startswith(("moons:", "tiles:"))


def _built_in_pool(name: str, real_size: int, seed: int) -> np.ndarray:
    """Points or images for the held-out, training and unseen sets together."""
    kind, _, argument = name.partition(":")
    try:
        number = float(argument)
    except ValueError as error:
        raise InputError(f"built-in data is named like moons:0.1 or tiles:20, not {name!r}") from error
    if kind == "moons":
        return two_moons(real_size + UNSEEN_MOONS, number, np.random.default_rng(seed))
    from gpucopy.bench.tiles import photo_tiles

    return photo_tiles(int(number))


def read_all(source: Any, role: str, settings: Settings, rows: slice = slice(None)) -> np.ndarray:
    """Features (n, d), or framed uint8 images (n, h, w, 3), or an array of such images where their sizes differ."""
    reader = open_role(source, role, settings)
    if isinstance(reader, Embedded):
        return reader.features[rows].cpu().numpy()
    runs = (run for job in reader.decoded([range(reader.count or 0)[rows]]) for run in job.runs)
    arrays = [frame(run, reader.reading.resize, reader.reading.crop).permute(0, 2, 3, 1).numpy() for run in runs]
    if len({array.shape[1:] for array in arrays}) == 1:
        images = np.concatenate(arrays)
    else:
        images = np.fromiter((image for array in arrays for image in array), dtype=object)
    return images[rows] if reader.count is None else images  # a stream can only be read whole


def as_source(samples: Any) -> Any:
    """`read_all` keeps images of several sizes in an array of objects, which a reader takes as a list."""
    return list(samples) if getattr(samples, "dtype", None) == np.dtype(object) else samples


class Data:
    """Generators read `train` and `unseen`. A source is loaded into memory only if one does, or to cut it."""

    def __init__(
        self,
        train: Any,
        heldout: Any,
        train_size: int | None,
        heldout_size: int | None,
        backbone: Any,
        settings: Settings,
        unseen_size: int | None = None,
    ) -> None:
        if is_built_in(train):
            train_size, heldout_size = train_size or BUILT_IN_TRAIN, heldout_size or BUILT_IN_HELDOUT
            pool = _built_in_pool(train, train_size + heldout_size, settings.seed)
            heldout, train = pool[:heldout_size], pool[heldout_size:]
        self._source, self._heldout, self.settings = train, heldout, settings
        self._train_size, self._heldout_size, self._unseen_size = train_size, heldout_size, unseen_size
        self._memory: dict[Any, Any] = {}

        # A set that is not cut goes to the reference as it was given, so that its features can come from the cache.
        if train_size:
            train = self._as_framed(self.train, "train")
        if heldout is not None and heldout_size:
            heldout = self._as_framed(self.heldout, "heldout")
        self.reference = Reference(train=train, heldout=heldout, backbone=backbone, **vars(settings))

    def _as_framed(self, images: Any, role: str) -> Reader | Embedded:
        """Opened so that the reference does not resize and crop them a second time."""
        return open_role(as_source(images), role, dataclasses.replace(self.settings, resize=None, crop=None))

    @functools.cached_property
    def train(self) -> np.ndarray:
        return read_all(self._source, "train", self.settings, slice(self._train_size))

    @functools.cached_property
    def heldout(self) -> np.ndarray | None:
        if self._heldout is None:
            return None
        return read_all(self._heldout, "heldout", self.settings, slice(self._heldout_size))

    @property
    def _unseen_rows(self) -> slice:
        start = self._train_size or sys.maxsize  # without train_size, every image is trained on
        stop = start + self._unseen_size if self._unseen_size else None
        return slice(start, stop)

    @functools.cached_property
    def _beyond_train(self) -> np.ndarray:
        images = read_all(self._source, "train", self.settings, self._unseen_rows)
        if not len(images):
            raise InputError("this generator needs unseen real images: set train_size below the training set's size")
        return images

    @functools.cached_property
    def _is_new(self) -> np.ndarray:
        """Real sets hold some pictures twice. Such an image is a copy, and cannot stand in for an honest sample."""
        is_new = np.ones(len(self._beyond_train), dtype=bool)
        if self.reference.train.thumbnails is not None:
            unseen = self.reference.embed(as_source(self._beyond_train))
            leaks = Reference(train=self.reference.train, heldout=unseen, device=self.reference.device).find_leaks()
            copies = self.reference.find_copies(unseen).copies
            is_new[[leak.index for leak in leaks]] = False
            is_new[[copy.index for copy in copies if copy.kind != "likely"]] = False
        return is_new

    @functools.cached_property
    def unseen(self) -> np.ndarray:
        """Real data that is neither trained on nor held out, and that copies no training image."""
        return self._beyond_train[self._is_new]

    @functools.cached_property
    def unseen_labels(self) -> np.ndarray:
        """The data set's classes; where it has none, ten k-means clusters."""
        dataset = getattr(open_source(self._source, "train"), "dataset", None)
        labels = getattr(dataset, "targets", None)
        if isinstance(self._source, str) and self._source.endswith(".npz"):
            with np.load(self._source) as archive:
                labels = archive.get("arr_1")
        if labels is not None:
            return np.asarray(labels)[self._unseen_rows][self._is_new]
        centres = fit_centres(self.unseen_features, 10, seed=0)
        return assign(self.unseen_features, centres).cpu().numpy()

    @functools.cached_property
    def unseen_features(self) -> torch.Tensor:
        return self.reference.embed(as_source(self.unseen)).features

    @functools.cached_property
    def index(self) -> Index:
        """Of the training features."""
        return Index(self.reference.train.features, self.settings.backend, self.reference.device)

    @functools.cached_property
    def ct(self) -> CTReference:
        reference, settings = self.reference, self.settings
        if reference.heldout is None:
            raise InputError("this metric needs heldout data")
        options = settings.cells, settings.pca_dim, settings.seed, settings.backend
        return CTReference(reference.train.features, reference.heldout.features, *options, reference.device)

    @functools.cached_property
    def quality(self) -> QualityReference:
        reference = self.reference
        heldout = reference.heldout.features if reference.heldout else None
        return QualityReference(reference.train.features, self.settings.backend, reference.device, heldout)

    def remember(self, key: Any, make: Callable[[], Any]) -> Any:
        """Keep what all draws share, such as a fitted model."""
        if key not in self._memory:
            self._memory[key] = make()
        return self._memory[key]
