"""Data sets that a library loads by name: Hugging Face's and torchvision's."""

import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpucopy import distributed
from gpucopy.errors import InputError, brief, import_extra
from gpucopy.sources.decode import Corrupt, Raw
from gpucopy.sources.files import walk
from gpucopy.sources.objects import Items, choose_image_key
from gpucopy.sources.source import Source, file_stamp
from gpucopy.storage import text_digest

_COLON_OUTSIDE_BRACKETS = re.compile(r":(?![^\[]*\])")  # a sliced split has one inside: train[:10%]


class StoredItems(Items):
    """A data set with no transform: its files alone decide its images. `state` changes whenever they do."""

    def __init__(self, dataset: Any, role: str, origin: str, state: str | None) -> None:
        super().__init__(dataset, role)
        self._origin = origin
        self._state = text_digest(state) if state else None

    def origin(self) -> str:
        return self._origin

    def stamp(self, span: range) -> str | None:
        return f"{self._state}:{span.start}:{span.stop}" if self._state else None


class HuggingFace(StoredItems):
    """Its image files are fetched as they are, for the workers to decode."""

    def __init__(self, dataset: Any, role: str, origin: str) -> None:
        super().__init__(dataset, role, origin, _arrow_state(dataset))
        image_type = import_extra("datasets", "datasets").Image
        image_columns = [name for name, feature in dataset.features.items() if isinstance(feature, image_type)]
        self._column = choose_image_key(image_columns, image_columns)
        self.is_encoded = self._column is not None
        if self.is_encoded:
            column = dataset.with_format(None).select_columns(self._column)
            self._encoded = column.cast_column(self._column, image_type(decode=False))

    def fetch(self, span: range) -> list[Raw]:
        if not self.is_encoded:
            return super().fetch(span)
        cells = self._encoded[span.start : span.stop][self._column]
        return [self._file_in(cell, index) for index, cell in zip(span, cells, strict=True)]

    def _file_in(self, cell: dict[str, Any] | None, index: int) -> Raw:
        if cell is None:
            return Corrupt("its row holds no image")
        if cell["bytes"] or Path(cell["path"]).is_file():
            return cell["bytes"] or cell["path"]
        return self._read(index)[0]  # a path that only the library can open, such as one inside an archive


def _arrow_state(dataset: Any) -> str | None:
    """None if the rows only point at image files, which can change without them."""
    first_cells = [cell for row in dataset.data.slice(0, 1).to_pylist() for cell in row.values()]
    is_linked = any(isinstance(cell, dict) and cell.get("path") and not cell.get("bytes") for cell in first_cells)
    if is_linked or not dataset.cache_files:
        return None
    return "\n".join([dataset._fingerprint, *(file_stamp(file["filename"]) for file in dataset.cache_files)])


def is_saved_dataset(folder: Path) -> bool:
    """Whether Hugging Face's `save_to_disk` wrote it."""
    is_one_split = (folder / "state.json").exists() and any(folder.glob("*.arrow"))
    return is_one_split or (folder / "dataset_dict.json").exists()


def open_saved_dataset(folder: Path, role: str) -> Source:
    if (index := folder / "dataset_dict.json").exists():
        splits = json.loads(index.read_bytes())["splits"]
        if len(splits) != 1:
            raise InputError(
                f"{role}: {folder} holds several splits: {', '.join(splits)}. Name one, such as {folder / splits[0]}."
            )
        folder /= splits[0]
    dataset = import_extra("datasets", "datasets").load_from_disk(str(folder))
    return HuggingFace(dataset, role, str(folder.resolve()))


def open_hugging_face(text: str, role: str) -> Source:
    """`hf:NAME:SPLIT` or `hf:NAME:CONFIG:SPLIT`."""
    _, name, *rest = _COLON_OUTSIDE_BRACKETS.split(text)
    if len(rest) not in (1, 2) or not rest[-1]:
        raise InputError(f"{text!r} must name a split, such as 'hf:{name}:train' or 'hf:{name}:CONFIG:train'")
    *config, split = rest
    load_dataset = import_extra("datasets", "datasets").load_dataset
    return HuggingFace(_load(text, lambda: load_dataset(name, *config, split=split)), role, text)


def open_torchvision(text: str, role: str) -> Source:
    """`torchvision:NAME:SPLIT[:ROOT]`."""
    from torchvision import datasets

    name, _, rest = text.removeprefix("torchvision:").partition(":")
    split, _, root = rest.partition(":")
    if not split:
        raise InputError(f"{text!r} must name a split, such as 'torchvision:{name}:train'")

    def load() -> Any:
        kind = getattr(datasets, name)
        return kind(str(Path(root or "data").expanduser()), **torchvision_options(kind, split))

    dataset = _load(text, load)
    # Which of the files below its root a data set reads, only it knows.
    folder = Path(dataset.root).resolve()
    files = [folder / name for name in walk(str(folder))]
    state = "\n".join(file_stamp(file) for file in files if file.exists())
    return StoredItems(dataset, role, f"{text} in {folder}", state)


def torchvision_options(kind: type, split: str) -> dict[str, Any]:
    """The arguments that choose a split, which each of torchvision's classes spells in its own way."""
    accepted = inspect.signature(kind).parameters
    options: dict[str, Any] = {"download": True} if "download" in accepted or "MNIST" in kind.__name__ else {}
    if kind.__name__ == "EMNIST":  # whose `split` is a choice of characters
        characters, _, split = split.rpartition("-")
        if not characters:
            raise ValueError("its splits are named like letters-train and balanced-test")
        return options | {"split": characters, "train": _is_training(split)}
    if kind.__name__ == "LSUN":
        return {"classes": [split] if "_" in split else split}  # bedroom_train, or every class's train
    for name in "train", "background":  # Omniglot's background set is its training set
        if name in accepted:
            return options | {name: _is_training(split)}
    for name in "split", "image_set":
        if name in accepted:
            return options | {name: split}
    if split != "all":
        raise ValueError(f"it has no splits. Name it torchvision:{kind.__name__}:all")
    return options


def _is_training(split: str) -> bool:
    if split not in ("train", "test"):
        raise ValueError("its splits are train and test")
    return split == "train"


def _load(text: str, load: Callable[[], Any]) -> Any:
    def load_or_explain() -> Any:
        try:
            return load()
        except Exception as error:  # each data set fails in its own way
            raise InputError(f"{text} could not be loaded: {brief(error)}") from error

    return distributed.download_once(load_or_explain)
