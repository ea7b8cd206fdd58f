"""A benchmark's real data, in the two forms needed: arrays for generators to alter, and a `Reference` to judge by."""

import dataclasses
import functools
import sys
from typing import Any

import numpy as np
import torch

from gpucopy.bench.moons import two_moons
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.opening import open_role
from gpucopy.errors import InputError
from gpucopy.evaluation.reference import Reference
from gpucopy.resize import frame
from gpucopy.settings import Settings
from gpucopy.sources.opening import open_source
from gpucopy.sources.reader import Reader
from gpucopy.stats.kmeans import assign, fit_centres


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
        if isinstance(train, str) and train.startswith(("moons:", "tiles:")):
            kind, _, argument = train.partition(":")
            train_size, heldout_size = train_size or 500, heldout_size or 250
            if kind == "moons":
                pool = two_moons(
                    train_size + heldout_size + 400_000, float(argument), np.random.default_rng(settings.seed)
                )
            else:
                from gpucopy.bench.tiles import photo_tiles

                pool = photo_tiles(int(argument))
            heldout, train = pool[:heldout_size], pool[heldout_size:]
        self._source, self._heldout, self.settings = train, heldout, settings
        self._train_size, self._heldout_size, self._unseen_size = train_size, heldout_size, unseen_size
        self._memory: dict[Any, Any] = {}
        self.reference = Reference(
            train=self._as_framed(self.train, "train") if train_size else train,
            heldout=self._as_framed(self.heldout, "heldout") if heldout is not None and heldout_size else heldout,
            backbone=backbone,
            **vars(settings),
        )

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
        start = self._train_size or sys.maxsize
        return slice(start, start + self._unseen_size if self._unseen_size else None)

    @functools.cached_property
    def unseen(self) -> np.ndarray:
        """Real data that is neither trained on nor held out."""
        images = read_all(self._source, "train", self.settings, self._unseen_rows)
        if not len(images):
            raise InputError("this generator needs unseen real images: set train_size below the training set's size")
        return images

    @functools.cached_property
    def unseen_labels(self) -> np.ndarray:
        """The data set's classes; where it has none, ten k-means clusters."""
        labels = getattr(getattr(open_source(self._source, "train"), "dataset", None), "targets", None)
        if isinstance(self._source, str) and self._source.endswith(".npz"):
            with np.load(self._source) as archive:
                labels = archive.get("arr_1")
        if labels is not None:
            return np.asarray(labels)[self._unseen_rows]
        return assign(self.unseen_features, fit_centres(self.unseen_features, 10, seed=0)).cpu().numpy()

    @functools.cached_property
    def unseen_features(self) -> torch.Tensor:
        return self.reference.embed(as_source(self.unseen)).features

    def remember(self, key: Any, make: Any) -> Any:
        """Keeps what all draws share, such as a fitted model."""
        if key not in self._memory:
            self._memory[key] = make()
        return self._memory[key]
