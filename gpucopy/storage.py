"""Writing files so that a crash or a full disk never leaves half of one, and versioned tensor files."""

import csv
import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpucopy.errors import InputError, brief

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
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


def load_tensors(path: PathLike, kind: str, version: int) -> tuple[dict[str, "Tensor"], Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            check_version(json.loads((file.metadata() or {}).get("gpucopy", "null")), kind, version, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return tensors, json.loads(tensors.pop("details").numpy().tobytes())
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        raise InputError(f"{path} could not be read as a {kind} file: {brief(error)}") from error
