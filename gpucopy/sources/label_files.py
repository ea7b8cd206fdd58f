"""Reads a file of prompts, captions or classes: text with one on each line, CSV, or JSON Lines."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpucopy.errors import InputError

# Where a file has several of these columns, the first counts.
CAPTION_COLUMNS = ("prompt", "prompts", "caption", "captions", "text")
CLASS_COLUMNS = ("label", "labels", "class", "class_label", "category", "group")
LABEL_COLUMNS = (*CAPTION_COLUMNS, *CLASS_COLUMNS)
NAME_COLUMNS = ("file_name", "filename", "file", "path", "image")
LABEL_SUFFIXES = (".txt", "", ".csv", ".tsv", ".jsonl")
METADATA_FILES = ("metadata.jsonl", "metadata.csv")  # as in a Hugging Face image folder

Record = dict[str, Any]


class Entry(NamedTuple):
    file_name: str | None  # None in every entry of a file that names no images
    label: str


def read_entries(path: Path, label_columns: Sequence[str] = LABEL_COLUMNS) -> list[Entry]:
    """The file's entries in order; at least one. A blank line inside a text file is an empty label."""
    if path.suffix.lower() in (".txt", ""):
        lines = read_text(path).rstrip().split("\n")
        entries = [Entry(None, as_label(line, str(path))) for line in lines]
    else:
        entries = _entries(read_records(path), path, label_columns)
    if not any(entry.label for entry in entries):
        raise InputError(f"{path} holds no prompts or labels")
    return entries


def read_records(path: Path) -> dict[int, Record]:
    """The rows of a CSV or JSON Lines file, by their line numbers. Blank rows are left out."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return _csv_records(path)
    if path.suffix.lower() == ".jsonl":
        return _json_records(path)
    raise InputError(f"{path} must be a .txt, .csv, .tsv or .jsonl file")


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError as error:
        raise InputError(f"there is no file {str(path)!r}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} must be saved as UTF-8: {error}") from error


def choose_column(columns: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The first wanted column that is there, however it is capitalised or spaced."""
    by_plain_name = {"_".join(str(column).lower().split()): column for column in columns}
    return next((by_plain_name[name] for name in wanted if name in by_plain_name), None)


def metadata_files(image_folders: Iterable[Path], top: Path) -> list[Path]:
    """Those in the images' folders, and in the folders above them as far as `top`."""
    folders = {above for folder in image_folders for above in (folder, *folder.parents) if above.is_relative_to(top)}
    return [folder / name for folder in sorted(folders) for name in METADATA_FILES if (folder / name).is_file()]


def as_file_name(value: Any) -> str:
    """With forward slashes, also if it was written on Windows."""
    return str(value).strip().replace("\\", "/")


def as_label(value: Any, where: str) -> str:
    """Text or a whole number, as text with plain spaces. Of a list of captions the first counts, as in diffusers."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]
    if not isinstance(value, str | int):
        raise InputError(f"a label must be text or a whole number, but {where} has {value!r:.60}")
    return " ".join(str(value).split())


def _entries(records: dict[int, Record], path: Path, label_columns: Sequence[str]) -> list[Entry]:
    if not records:
        return []
    columns = list(next(iter(records.values())))
    name_column = choose_column(columns, NAME_COLUMNS)
    label_column = choose_column(columns, label_columns)
    if label_column is None:
        raise InputError(
            f"{path} needs a column named one of {', '.join(label_columns)}. Its first line has {columns!s:.200}."
        )

    entries = []
    for line, record in records.items():
        where = f"line {line} of {path}"
        for column in filter(None, (label_column, name_column)):
            if record.get(column) is None:
                raise InputError(f"{where} has no {column!r}")
        file_name = as_file_name(record[name_column]) if name_column else None
        entries.append(Entry(file_name, as_label(record[label_column], where)))
    return entries


def _csv_records(path: Path) -> dict[int, Record]:
    text = read_text(path)
    header_line = text.lstrip().partition("\n")[0]
    # With a single column that is the tab, which leaves a prompt's commas alone.
    delimiter = max("\t,;", key=header_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        numbered = [(reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV at line {reader.line_num}: {error}") from error
    rows = {line: row for line, row in numbered if any(cell.strip() for cell in row)}
    if not rows:
        return {}

    header = rows.pop(min(rows))
    for line, row in rows.items():
        if any(cell.strip() for cell in row[len(header) :]):
            raise InputError(
                f"line {line} of {path} has {len(row)} cells, but its first line names {len(header)}. The first line "
                f"must name the columns, and text that holds {delimiter!r} must stand in double quotes."
            )
    return {line: dict(zip(header, row, strict=False)) for line, row in rows.items()}


def _json_records(path: Path) -> dict[int, Record]:
    records = {}
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            value = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(f"line {line} of {path} is not a whole JSON value: {error.msg}") from error
        if isinstance(value, list):
            raise InputError(f"line {line} of {path} is a list. JSON Lines has one entry on each line.")
        records[line] = value if isinstance(value, dict) else {"text": value}
    return records
