"""Sources that are Python objects: Datasets, DataLoaders and iterables."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from gpucopy.errors import InputError, brief
from gpucopy.features import as_tensor
from gpucopy.randomness import seeded
from gpucopy.sources.decode import Corrupt, Raw, count_of
from gpucopy.sources.source import Source
from gpucopy.sources.values import CHANNELS, channels_first

IMAGE_KEYS = ("image", "images", "img", "pixel_values", "x", "jpg", "jpeg", "png", "webp", "bytes")


def choose_image_key(keys: Collection[str], image_like: Sequence[str]) -> str | None:
    """The one key with an image's usual name or, if none has such a name, the one whose value looks like an image."""
    named = [key for key in IMAGE_KEYS if key in keys]
    if len(named) > 1 and "pixel_values" in named:  # made from the other, by normalising and augmenting it
        named.remove("pixel_values")
    candidates = named or image_like
    return candidates[0] if len(candidates) == 1 else None


def _is_image_like(value: Any) -> bool:
    return isinstance(value, Image.Image | bytes) or getattr(value, "ndim", 0) >= 2


def _is_batch(value: Any) -> bool:
    """Whether an array is several images, or rows of features, and not one image."""
    if not isinstance(value, Tensor | np.ndarray):
        return False
    if value.ndim == 2:
        return as_tensor(value).is_floating_point()
    if value.ndim == 3:
        return value.shape[0] not in CHANNELS and value.shape[2] not in CHANNELS
    return value.ndim == 4


def _images_in(item: Any, role: str, batched: bool) -> Any:
    """The image, batch or list of images in an item that also holds labels."""
    if isinstance(item, Mapping):
        key = choose_image_key(item, [key for key, value in item.items() if _is_image_like(value)])
        if key is None:
            raise InputError(f"{role} yields dicts with the keys {list(item)}; exactly one must be named 'image'")
        return _images_in(item[key], role, batched)
    if isinstance(item, tuple | list) and item:
        if batched and all(_is_image_like(part) and not _is_batch(part) for part in item):
            return list(item)
        return _images_in(item[0], role, batched)
    if not isinstance(item, Tensor | np.ndarray | Image.Image | bytes):
        raise InputError(f"{role} yields {type(item).__name__}, not images")
    return item


def unpack(item: Any, role: str, batched: bool) -> list[Raw]:
    images = _images_in(item, role, batched)
    if isinstance(images, list):
        return [raw for image in images for raw in unpack(image, role, batched=False)]
    if isinstance(images, Image.Image | bytes):
        return [images]
    values = as_tensor(images)
    return [channels_first(values if batched else values[None], role)]


def unpack_all(result: Any, role: str) -> list[Raw]:
    """All the images in a sampler's result: a list may hold single images, chunks, or by mistake a trajectory."""
    if isinstance(result, list | tuple) and result and all(map(_is_image_like, result)):
        batched = _is_batch(result[0])
        return [raw for part in result for raw in unpack(part, role, batched)]
    return unpack(result, role, batched=True)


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
        files = getattr(dataset, "imgs", None)  # torchvision's ImageFolder lists (path, class)
        is_image_folder = isinstance(files, list) and isinstance(files[0], tuple)
        return str(files[index][0]) if files and is_image_folder else f"#{index}"


class Loader(Items):
    """A DataLoader's images, each once and in the Dataset's order, whatever its shuffling and drop_last."""

    def __init__(self, loader: DataLoader, role: str) -> None:
        super().__init__(loader.dataset, role, _listed_indices(loader))
        self.loader = loader
        self.job_size = loader.batch_size or self.job_size  # what its collate_fn expects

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
                except OSError:  # read one at a time, to find out which
                    raws = [raw for index in span for raw in self._read(index)]
            yield raws

    def _unpack_one(self, item: Any) -> list[Raw]:
        return self._unpack_batch(self.loader.collate_fn([item]), 1)

    def _unpack_batch(self, batch: Any, count: int) -> list[Raw]:
        # Three grey images with their masks must not pass for a list of two colour images.
        is_list_of_fields = isinstance(batch, list | tuple) and len(batch) not in (0, count)
        raws = unpack(batch[0] if is_list_of_fields else batch, self.role, batched=True)
        if count_of(raws) != count:
            raise InputError(f"{self.role}'s collate_fn made {count_of(raws)} images of {count} items")
        return raws


def _listed_indices(loader: DataLoader) -> list[int] | None:
    """The items that a loader is confined to, if it lists them. Running its sampler would give just one draw."""
    batch_sampler: Any = loader.batch_sampler
    if isinstance(batch_sampler, list | tuple):
        return sorted({int(index) for batch in batch_sampler for index in batch})
    sampler = getattr(batch_sampler, "sampler", None)
    lightning_wrapper = getattr(sampler, "dataset", None)  # under DDP, Lightning hides the user's sampler in one
    sampler = getattr(lightning_wrapper, "_sampler", sampler)
    indices = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    return sorted(set(map(int, indices))) if isinstance(indices, Sequence | np.ndarray | Tensor) else None


class Stream:
    """An iterable that can be read only once, of batches or of single images. `head` is its first item."""

    path = None
    job_size = 1
    is_encoded = False
    is_reference_batch = False

    def __init__(self, iterable: Iterable[Any], role: str) -> None:
        self.role = role
        self._items = _seeded_batches(iterable) if isinstance(iterable, DataLoader) else iter(iterable)
        try:
            first_item = next(self._items)
        except StopIteration:
            raise InputError(f"{role} yields nothing. A generator can be read only once.") from None
        # The first item decides: a last batch of three grey images must not pass for one colour image.
        first = _images_in(first_item, role, batched=True)
        _check_unambiguous(first, role)
        self._batched = isinstance(first, list) or _is_batch(first)
        self.head = unpack(first_item, role, self._batched)

    def __iter__(self) -> Iterator[list[Raw]]:
        yield self.head
        for item in self._items:
            yield unpack(item, self.role, self._batched)

    def name(self, index: int) -> str:
        return f"#{index}"


def _check_unambiguous(images: Any, role: str) -> None:
    if isinstance(images, list) and len(images) == 2:
        raise InputError(f"{role} yields pairs, which may be two images or an image and its mask. Yield one at a time.")
    shape = tuple(getattr(images, "shape", ()))
    if len(shape) == 2 and shape[0] == shape[1] > 2 and _is_batch(images):
        raise InputError(
            f"{role} yields floats of shape {shape}, which may be a grey image or a batch of features. Give images "
            "the shape (1, h, w), or join the features into one array."
        )
    if len(shape) == 3 and shape[0] == 4:
        raise InputError(
            f"{role} yields the shape {shape}, which may be four grey images or one with alpha. Give them the shape "
            "(4, 1, h, w) or (1, 4, h, w)."
        )


def _seeded_batches(loader: DataLoader) -> Iterator[Any]:
    """Iterating a DataLoader would advance the caller's random state."""
    with seeded(0):
        batches = iter(loader)
    for number in itertools.count():
        with seeded(number):
            batch = next(batches, None)
        if batch is None:
            return
        yield batch
