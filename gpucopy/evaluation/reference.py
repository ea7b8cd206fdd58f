"""`Reference` does the work on the real images once; `evaluate` is the one-call form."""

import dataclasses
import functools
from typing import Any

import torch
from torch import nn

from gpucopy.backbones.embedder import Embedder
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.opening import open_role
from gpucopy.embedding.pipeline import embed_reader, make_embedder
from gpucopy.errors import InputError
from gpucopy.evaluation import roles
from gpucopy.evaluation.assemble import RealSide, assemble
from gpucopy.features import check_count, check_dimensions, place
from gpucopy.hardware import pick_device
from gpucopy.report.result import Report
from gpucopy.search import check_backend
from gpucopy.settings import DEFAULT_BACKBONE, Settings
from gpucopy.sources.reader import Reader
from gpucopy.stats.ct import MIN_SAMPLES
from gpucopy.storage import PathLike, load_tensors, save_tensors

FORMAT, VERSION = "gpucopy-reference", 2
_SAVED_OPTIONS = ("weights", "value_range", "resize", "crop", "cells", "pca_dim", "seed", "quality", "audit_train")


class Reference:
    """A training set and optional held-out set, embedded and indexed, to evaluate any number of sample sets against.

    Each set may be a path, tensor, array, Dataset, DataLoader or iterable of batches, of images or of ready-made
    (n, d) features. `backbone` is a name, a module or an `Embedder`; `options` are those of `Settings`.

    >>> train, fresh = torch.rand(2, 200, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    >>> reference = Reference(train=train, backbone="pixels")
    >>> reference.evaluate(fresh).copy_rate, reference.evaluate(train[:50].flip(3)).copy_rate
    (0.0, 1.0)
    """

    def __init__(
        self, *, train: Any, heldout: Any = None, backbone: str | nn.Module = DEFAULT_BACKBONE, **options: Any
    ) -> None:
        self._prepare({"train": train, "heldout": heldout}, backbone, Settings.from_options(options))

    def _prepare(self, given: dict[str, Any], backbone: str | nn.Module, settings: Settings) -> dict[str, Any]:
        """Open and check every set, then embed the real ones. Returns what was opened."""
        self.settings, self._backbone = settings, backbone
        inherited = backbone.device if isinstance(backbone, Embedder) else None
        self.device = pick_device(settings.device or inherited)
        check_backend(settings.backend, self.device)
        roles.check_distinct(**given)
        if given["train"] is None:
            raise InputError("train is needed: the images that the generator was trained on")
        opened = {
            role: open_role(data, role, settings, MIN_SAMPLES) for role, data in given.items() if data is not None
        }
        self._check_compatible(opened)
        self.train = self._embed(opened["train"])
        self.heldout = self._embed(opened["heldout"]) if "heldout" in opened else None
        self.real_side = RealSide(self.train, self.heldout, settings, self.device)
        return opened

    @functools.cached_property
    def embedder(self) -> Embedder:
        return make_embedder(self._backbone, self.settings)

    def _check_compatible(self, opened: dict[str, Reader | Embedded]) -> None:
        ready = {role: data for role, data in opened.items() if isinstance(data, Embedded)}
        makers = {role: data.made_by for role, data in ready.items()}
        widths = {role: data.features.shape[1] for role, data in ready.items()}
        for role, data in opened.items():
            if isinstance(data, Reader):
                makers[role] = self.embedder.identity
                if data.first is not None and any(images.made_by is None for images in ready.values()):
                    widths[f"{role} (by {self.embedder.name})"] = self.embedder(data.first).shape[1]
        roles.check_same_backbone(**makers)
        advice = "An (n, d) array counts as features, which must all come from one backbone. Reshape flattened images."
        check_dimensions(advice, **widths)

    def _embed(self, opened: Reader | Embedded, minimum: int = MIN_SAMPLES) -> Embedded:
        if isinstance(opened, Reader):
            role, opened = opened.role, embed_reader(opened, self.embedder, self.settings)
            check_count(len(opened), role, minimum)
        return dataclasses.replace(opened, features=place(opened.features, self.device))

    def embed(self, generated: Any, minimum: int = MIN_SAMPLES) -> Embedded:
        """Samples, checked against this reference and embedded. `evaluate` takes the result as it is."""
        opened = open_role(generated, "generated", self.settings, minimum)
        self._check_compatible({"train": self.train, "generated": opened})
        samples = self._embed(opened, minimum)
        check_dimensions(train=self.train.features.shape[1], generated=samples.features.shape[1])
        return samples

    def evaluate(self, generated: Any) -> Report:
        return assemble(self.embed(generated), self.real_side)

    def prepare(self) -> None:
        """Do now, with its checks, the work that would wait for the first samples."""
        self.real_side.prepare()

    def quieten(self) -> None:
        """Show no more progress bars."""
        self.settings = dataclasses.replace(self.settings, progress=False)

    def save(self, path: PathLike) -> None:
        """Write the features, thumbnails, names and options to one safetensors file."""
        tensors: dict[str, torch.Tensor] = {}
        details: dict[str, Any] = {"options": {name: getattr(self.settings, name) for name in _SAVED_OPTIONS}}
        for role, images in ("train", self.train), ("heldout", self.heldout):
            if images:
                packed, details[role] = images.pack(f"{role}.")
                tensors |= packed
        save_tensors(path, FORMAT, VERSION, tensors, details)

    @classmethod
    def load(cls, path: PathLike, *, backbone: str | nn.Module | None = None, **options: Any) -> "Reference":
        """Read what `save` wrote. Give `backbone` again if it was your own module; `options` override the saved."""
        tensors, details = load_tensors(path, FORMAT, VERSION)
        sets = {role: Embedded.unpack(tensors, details[role], f"{role}.") for role in details.keys() - {"options"}}
        saved = (sets["train"].made_by or {}).get("backbone", DEFAULT_BACKBONE)
        return cls(**sets, backbone=saved if backbone is None else backbone, **details["options"] | options)


def evaluate(
    generated: Any, *, train: Any, heldout: Any = None, backbone: str | nn.Module = DEFAULT_BACKBONE, **options: Any
) -> Report:
    """Does the generator of `generated` copy `train`? Without `heldout` there is a copy rate but no C_T.

    The arguments are those of `Reference`. Every set is opened and checked before any is embedded.

    >>> train, heldout, fresh = torch.rand(3, 200, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    >>> report = evaluate(torch.cat([train[:20], fresh[20:]]), train=train, heldout=heldout, backbone="pixels")
    >>> report.verdict, report.copy_rate
    ('copying', 0.1)
    """
    reference = Reference.__new__(Reference)
    given = {"generated": generated, "train": train, "heldout": heldout}
    return reference.evaluate(reference._prepare(given, backbone, Settings.from_options(options)).get("generated"))
