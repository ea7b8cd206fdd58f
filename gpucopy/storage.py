"""Writing files so that a crash or a full disk never leaves half of one, and versioned tensor files."""

import csv
import hashlib
import io
import json
import mmap
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from gpucopy.errors import InputError, brief

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]
Mapped = mmap.mmap | bytearray

MIN_MAPPED_BYTES = 2**24  # less is kept in memory, since each mapping holds a file handle
_MAP_NORESERVE = 0x4000  # Linux's flag, which Python names only from 3.13


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` once it is whole."""
    path = path.expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(folder: Path, destination: PathLike) -> None:
    """Raise unless `folder` can be written to, or made. `destination` is what the user asked for, for the message."""
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{destination} cannot be written: {existing} is not a writable folder")


def write_files(folder: PathLike, texts: dict[str, str]) -> None:
    """Write every text in full before any file is replaced."""
    with ExitStack() as stack:
        for name, text in texts.items():
            draft = stack.enter_context(replacing(Path(folder, name)))
            draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]


def to_json(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False) + "\n"


def to_csv(columns: list[str], rows: Iterable[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows([_as_plain_text(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _as_plain_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def check_version(header: Any, kind: str, version: int, path: PathLike) -> None:
    if not isinstance(header, dict) or header.get("format") != kind:
        raise InputError(f"{path} is not a {kind} file")
    if header["version"] > version:
        raise InputError(f"{path} has {kind} version {header['version']}, which needs a newer gpucopy")


def save_tensors(path: PathLike, kind: str, version: int, tensors: dict[str, "Tensor"], details: Any) -> None:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    # Details go in as bytes: a million names would overflow the safetensors header.
    encoded = torch.frombuffer(bytearray(json.dumps(details), "ascii"), dtype=torch.uint8)
    stored = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()} | {"details": encoded}
    with replacing(Path(path)) as draft:
        try:
            save_file(stored, draft, {"gpucopy": json.dumps({"format": kind, "version": version})})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {brief(error)}") from error


def map_file(path: PathLike) -> Mapped:
    with Path(path).open("rb") as file:
        return map_open_file(file)


def map_open_file(file: IO[bytes]) -> Mapped:
    """A file's content, read from disk as it is used. Writing to it never changes the file."""
    if os.fstat(file.fileno()).st_size < MIN_MAPPED_BYTES:
        file.seek(0)
        return bytearray(file.read())
    if sys.platform == "linux":  # which otherwise refuses a private mapping that is larger than memory
        return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def load_tensors(path: PathLike, kind: str, version: int) -> tuple[dict[str, "Tensor"], Any]:
    """The tensors, as views of the file, and the details that `save_tensors` was given."""
    from safetensors import SafetensorError, safe_open

    location = Path(path).expanduser()
    try:
        with safe_open(location, "numpy") as file:  # which checks the file's layout
            check_version(json.loads((file.metadata() or {}).get("gpucopy", "null")), kind, version, path)
        tensors = _view_tensors(map_file(location))
        return tensors, json.loads(tensors.pop("details").numpy().tobytes())
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        raise InputError(f"{path} could not be read as a {kind} file: {brief(error)}") from error


def _view_tensors(content: Mapped) -> dict[str, "Tensor"]:
    """A safetensors file is the length of its JSON header in 8 bytes, the header, and then the tensors' bytes.

    The library's own loader cannot map a file that is larger than memory.
    """
    import torch

    floats = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    integers = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
    dtypes = floats | integers | {"BOOL": torch.bool}
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:header_end])
    del header["__metadata__"]
    data = torch.frombuffer(content, dtype=torch.uint8, offset=header_end)
    tensors = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        tensors[name] = data[start:stop].view(dtypes[entry["dtype"]]).view(entry["shape"])
    return tensors
