"""Finds a label for each image of a source: its caption, its prompt or its class."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from gpucopy.errors import InputError
from gpucopy.randomness import seeded
from gpucopy.sources.label_files import (
    LABEL_COLUMNS,
    METADATA_FILES,
    Entry,
    as_label,
    choose_column,
    metadata_files,
    read_entries,
    read_text,
)
from gpucopy.sources.objects import Items
from gpucopy.sources.opening import is_container_name
from gpucopy.sources.source import Source
from gpucopy.storage import PathLike

CAPTION_SUFFIXES = (".txt", ".caption")  # as kohya's scripts read them


class NoLabelsError(InputError):
    """The source has no labels of the kind that was asked for. Labels that are there but wrong raise `InputError`."""


def image_labels(source: Any, origin: PathLike = "auto") -> list[str]:
    """One label for each image of what `open_source` returned, in its order.

    `origin` is the path of a captions or metadata file, or one of these words:

    - "dataset": the labels of a Dataset, by their class names where it has them.
    - "captions": metadata.jsonl or metadata.csv among the images, or else a .txt file beside each image.
    - "folders": the folder that each image lies in.
    - "auto": the first of those three that the source has.
    """
    if not isinstance(source, Source):
        raise NoLabelsError("a stream can be read only once, so its labels must be given as a list")
    finders = {"dataset": _dataset_labels, "captions": _caption_labels, "folders": _folder_labels}
    if origin == "auto":
        return _first_found(source, list(finders.values()))
    if isinstance(origin, str) and origin in finders:
        return _first_found(source, [finders[origin]])
    return _file_labels(source, Path(origin).expanduser())


def image_captions(source: Any) -> list[str]:
    """Like `image_labels`, but a folder's name does not count: it is seldom the prompt that a model was trained on."""
    return _first_found(source, [_dataset_labels, _caption_labels])


def _first_found(source: Source, finders: Sequence[Callable[[Source], list[str]]]) -> list[str]:
    """Each finder's `NoLabelsError` holds a clause about the images, which becomes part of one message."""
    reasons = []
    for finder in finders:
        try:
            return finder(source)
        except NoLabelsError as error:
            reasons.append(str(error))
    raise NoLabelsError(f"found no labels for the images: {'; '.join(reasons)}")


def _image_paths(source: Source) -> list[Path]:
    """Absolute, with links left as they are, since a caption lies beside the link. An archive counts as a folder."""
    folder = source.path if source.path and source.path.is_dir() else Path()
    return [_absolute(folder / source.name(index)) for index in range(source.count)]


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve would follow links)


def _file_labels(source: Source, file: Path) -> list[str]:
    entries = read_entries(file)
    if entries[0].file_name is not None:
        return _match_names(_image_paths(source), entries, file)
    if len(entries) != source.count:
        raise InputError(
            f"{file} has {len(entries):,} labels for {source.count:,} images. Give one for each image, in the "
            "images' order, or add a column named file_name."
        )
    return [entry.label for entry in entries]


def _match_names(images: list[Path], entries: list[Entry], file: Path) -> list[str]:
    """Give each image the label whose file name is the longest ending of its path."""
    labels: dict[tuple[str, ...], str] = {}
    for entry in entries:
        name = Path(entry.file_name or "")
        if ".." in name.parts:
            name = _absolute(file.parent / name)
        if labels.setdefault(name.parts, entry.label) != entry.label:
            raise InputError(f"{file} gives {entry.file_name} two different labels")

    owners: dict[tuple[str, ...], Path] = {}
    matched = []
    for image in images:
        endings = (image.parts[start:] for start in range(len(image.parts)))
        ending = next((ending for ending in endings if ending in labels), None)
        if ending is None:
            raise InputError(f"{file} has no label for {image}. Its file names look like {entries[0].file_name!r}.")
        if owners.setdefault(ending, image) != image:
            raise InputError(f"{Path(*ending)} in {file} could be {owners[ending]} or {image}. Add its folder.")
        matched.append(labels[ending])
    return matched


def _caption_labels(source: Source) -> list[str]:
    images = _image_paths(source)
    if not images[0].is_file():
        raise NoLabelsError("they are not loose files, which could have captions beside them")
    image_folders = {image.parent for image in images}
    top = _absolute(source.path) if source.path else Path(os.path.commonpath(list(image_folders)))
    if files := metadata_files(image_folders, top):
        entries = [entry for file in files for entry in _located_entries(file)]
        return _match_names(images, entries, files[0])

    captions = [_caption_file(image) for image in images]
    if not any(captions):
        raise NoLabelsError(f"they have no {' or '.join(METADATA_FILES)}, and no .txt file beside each")
    if None in captions:
        uncaptioned = images[captions.index(None)]
        raise InputError(f"{captions.count(None):,} of {len(images):,} images have no caption, first {uncaptioned}")
    return [as_label(read_text(caption), str(caption)) for caption in captions if caption]


def _located_entries(file: Path) -> list[Entry]:
    """The entries of a metadata file, with their file names made absolute."""
    entries = read_entries(file)
    if entries[0].file_name is None:
        raise InputError(f"{file} needs a column named file_name")
    return [Entry(str(_absolute(file.parent / str(entry.file_name))), entry.label) for entry in entries]


def _caption_file(image: Path) -> Path | None:
    beside = (image.with_suffix(suffix) for suffix in CAPTION_SUFFIXES)
    return next((file for file in beside if file.is_file()), None)


def _folder_labels(source: Source) -> list[str]:
    """The part of each image's folder that is not common to all. The name of a shard is no class."""
    folders = [
        Path(*(part for part in image.parent.parts if not is_container_name(part))) for image in _image_paths(source)
    ]
    if len(set(folders)) == 1:
        raise NoLabelsError("they do not lie in a folder for each class")
    common = Path(os.path.commonpath(folders))
    if common in folders:
        raise InputError(f"{source.name(folders.index(common))} lies in no class folder, though other images do")
    return [folder.relative_to(common).as_posix() for folder in folders]


def _dataset_labels(source: Source) -> list[str]:
    if not isinstance(source, Items):
        raise NoLabelsError("they are not a Dataset")
    dataset, positions = source.dataset, list(source.order)
    while isinstance(dataset, Subset):
        positions = [int(dataset.indices[position]) for position in positions]
        dataset = dataset.dataset

    # The first two forms give their labels without decoding any image.
    if hasattr(dataset, "column_names"):  # Hugging Face
        column = _label_key(dataset.column_names)
        cells = dataset.with_format(None)[column][:]
        labels, class_names = [cells[at] for at in positions], getattr(dataset.features[column], "names", None)
    elif hasattr(dataset, "targets"):  # torchvision
        labels, class_names = [dataset.targets[at] for at in positions], getattr(dataset, "classes", None)
    else:
        with seeded(0):  # its transforms may draw random numbers
            labels, class_names = [_item_label(dataset[at]) for at in positions], None
    return [_class_name(label, class_names) for label in labels]


def _label_key(keys: Sequence[str]) -> str:
    key = choose_column(keys, LABEL_COLUMNS)
    if key is None:
        raise NoLabelsError(f"their Dataset has none of the columns {', '.join(LABEL_COLUMNS)}")
    return key


def _item_label(item: Any) -> Any:
    if isinstance(item, Mapping):
        return item[_label_key(list(item))]
    if isinstance(item, tuple | list) and len(item) > 1:
        return item[1]
    raise NoLabelsError("their Dataset yields images alone")


def _class_name(label: Any, class_names: Sequence[str] | None) -> str:
    label = label.tolist() if getattr(label, "ndim", None) == 0 else label
    if class_names and isinstance(label, int) and 0 <= label < len(class_names):
        return str(class_names[label])
    return as_label(label, "the Dataset")
