"""Sources that are Python objects: Datasets, DataLoaders and iterables."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from gpucopy.errors import InputError, brief
from gpucopy.features import as_tensor
from gpucopy.randomness import seeded
from gpucopy.sources.decode import CHANNELS, Corrupt, Raw, channels_first
from gpucopy.sources.source import Source
from gpucopy.storage import text_digest

IMAGE_KEYS = ("image", "images", "img", "pixel_values", "x", "jpg", "jpeg", "png", "webp")


def _is_pictorial(value: Any) -> bool:
    return isinstance(value, Image.Image | bytes) or getattr(value, "ndim", 0) >= 2


def _is_image_list(item: Any) -> bool:
    return isinstance(item, list | tuple) and all(_is_pictorial(part) and not _is_batch(part) for part in item)


def _picture_in(item: Any, role: str, batched: bool) -> Any:
    """The image or images of an item that also holds labels."""
    if isinstance(item, Mapping):
        keys = [key for key in (*IMAGE_KEYS, "bytes") if key in item]
        keys = keys or [key for key, value in item.items() if _is_pictorial(value)]
        if len(keys) != 1:
            raise InputError(f"{role} yields dicts with the keys {list(item)}; exactly one must be named 'image'")
        return _picture_in(item[keys[0]], role, batched)
    if isinstance(item, tuple | list) and item:
        return list(item) if batched and _is_image_list(item) else _picture_in(item[0], role, batched)
    if not isinstance(item, Tensor | np.ndarray | Image.Image | bytes):
        raise InputError(f"{role} yields {type(item).__name__}, not images")
    return item


def unpack(item: Any, role: str, batched: bool) -> list[Raw]:
    picture = _picture_in(item, role, batched)
    if isinstance(picture, list):
        return [raw for part in picture for raw in unpack(part, role, batched=False)]
    if isinstance(picture, Image.Image | bytes):
        return [picture]
    values = as_tensor(picture)
    return [channels_first(values if batched else values[None], role)]


def unpack_all(result: Any, role: str) -> list[Raw]:
    """All the images in a sampler's result: a list may hold single images, chunks, or by mistake a trajectory."""
    if isinstance(result, list | tuple) and result and all(map(_is_pictorial, result)):
        batched = _is_batch(result[0])
        return [raw for part in result for raw in unpack(part, role, batched)]
    return unpack(result, role, batched=True)


def count_of(raws: Iterable[Raw]) -> int:
    return sum(len(raw) if isinstance(raw, Tensor) else 1 for raw in raws)


class Items(Source):
    """A map-style Dataset. Random transforms are seeded, so that every run sees the same images."""

    def __init__(self, dataset: Any, role: str, order: Sequence[int] | None = None) -> None:
        self.dataset, self.role = dataset, role
        self.order = range(len(dataset)) if order is None else order
        self.count = len(self.order)

    def _read(self, index: int) -> list[Raw]:
        try:
            return self._unpack_one(self.dataset[self.order[index]])
        except OSError as error:
            return [Corrupt(brief(error))]

    def _unpack_one(self, item: Any) -> list[Raw]:
        return unpack(item, self.role, batched=False)

    def fetch(self, span: range) -> list[Raw]:
        with seeded(span.start):
            return [raw for index in span for raw in self._read(index)]

    def name(self, index: int) -> str:
        dataset, index = self.dataset, self.order[index]
        while isinstance(dataset, Subset):  # as random_split makes
            index, dataset = int(dataset.indices[index]), dataset.dataset
        files = getattr(dataset, "imgs", None)  # torchvision's ImageFolder
        return str(files[index][0]) if isinstance(files, list) and isinstance(files[0], tuple) else f"#{index}"


class StoredItems(Items):
    """A data set that was opened by its name, with no transform: its files alone decide its images."""

    def __init__(self, dataset: Any, role: str, origin: str, state: str | None) -> None:
        super().__init__(dataset, role)
        self._origin, self._state = origin, state and text_digest(state)

    def origin(self) -> str:
        return self._origin

    def stamp(self, span: range) -> str | None:
        return self._state and f"{self._state}:{span.start}:{span.stop}"


class Loader(Items):
    """A DataLoader's images, each once and in the Dataset's order, whatever its shuffling and drop_last."""

    def __init__(self, loader: DataLoader, role: str) -> None:
        super().__init__(loader.dataset, role, _drawn_from(loader))
        self.loader, self.job_size = loader, loader.batch_size or self.job_size  # what its collate_fn expects

    def fetch(self, span: range) -> list[Raw]:
        return next(self._load([span], workers=0))

    def fetch_all(self, spans: Iterable[range]) -> Iterator[list[Raw]]:
        return self._load(list(spans), self.loader.num_workers)

    def _load(self, spans: list[range], workers: int) -> Iterator[list[Raw]]:
        ordered = DataLoader(
            self.dataset,
            batch_sampler=[list(self.order[span.start : span.stop]) for span in spans],
            num_workers=workers,
            collate_fn=self.loader.collate_fn,
            worker_init_fn=self.loader.worker_init_fn,
            multiprocessing_context=self.loader.multiprocessing_context if workers else None,
        )
        with seeded(0):
            batches = iter(ordered)
        for span in spans:
            with seeded(span.start):
                try:
                    raws = self._unpack_batch(next(batches), len(span))
                except OSError:  # one at a time, to find out which
                    raws = [raw for index in span for raw in self._read(index)]
            yield raws

    def _unpack_one(self, item: Any) -> list[Raw]:
        return self._unpack_batch(self.loader.collate_fn([item]), 1)

    def _unpack_batch(self, batch: Any, count: int) -> list[Raw]:
        # Three grey images with their masks must not pass for a list of two colour images.
        is_fields = isinstance(batch, list | tuple) and 0 < len(batch) != count
        raws = unpack(batch[0] if is_fields else batch, self.role, batched=True)
        if count_of(raws) != count:
            raise InputError(f"{self.role}'s collate_fn made {count_of(raws)} images of {count} items")
        return raws


def _drawn_from(loader: DataLoader) -> list[int] | None:
    """The items that a loader is confined to, if it lists them. Running its sampler would give just one draw."""
    batches: Any = loader.batch_sampler
    if isinstance(batches, list | tuple):
        return sorted(set(map(int, itertools.chain.from_iterable(batches))))
    sampler = getattr(batches, "sampler", None)
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # inside Lightning's DDP wrapper
    listed = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    return sorted(set(map(int, listed))) if isinstance(listed, Sequence | np.ndarray | Tensor) else None


class Stream:
    """An iterable that can be read only once, of batches or of single images."""

    path = None
    is_reference_batch = False

    def __init__(self, iterable: Iterable[Any], role: str) -> None:
        self.role = role
        self._items = _isolated(iterable) if isinstance(iterable, DataLoader) else iter(iterable)
        head = list(itertools.islice(self._items, 1))
        if not head:
            raise InputError(f"{role} yields nothing. A generator can be read only once.")
        # The first item decides: a last batch of three grey images must not pass for one colour image.
        first = _picture_in(head[0], role, batched=True)
        self._batched = isinstance(first, list) or _is_batch(first)
        if isinstance(first, list) and len(first) == 2:
            raise InputError(
                f"{role} yields pairs, which may be two images or an image and its mask. Yield one at a time."
            )
        if self._batched and getattr(first, "ndim", 0) == 2 and first.shape[0] == first.shape[1] > 2:
            raise InputError(
                f"{role} yields floats of shape {tuple(first.shape)}, which may be a grey image or a batch of "
                "features. Give images the shape (1, h, w), or join the features into one array."
            )
        if getattr(first, "ndim", 0) == 3 and first.shape[0] == 4:
            raise InputError(
                f"{role} yields the shape {tuple(first.shape)}, which may be four grey images or one with alpha. "
                "Give them the shape (4, 1, h, w) or (1, 4, h, w)."
            )
        self.head = unpack(head[0], role, self._batched)

    def __iter__(self) -> Iterator[list[Raw]]:
        yield self.head
        for item in self._items:
            yield unpack(item, self.role, self._batched)

    def name(self, index: int) -> str:
        return f"#{index}"


def _isolated(loader: DataLoader) -> Iterator[Any]:
    """Iterating a DataLoader would advance the caller's random state."""
    with seeded(0):
        batches = iter(loader)
    for number in itertools.count():
        with seeded(number):
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def _is_batch(picture: Any) -> bool:
    if not isinstance(picture, Tensor | np.ndarray):
        return False
    if picture.ndim == 3:
        return picture.shape[0] not in CHANNELS and picture.shape[2] not in CHANNELS
    return picture.ndim == 4 or (picture.ndim == 2 and as_tensor(picture).is_floating_point())
