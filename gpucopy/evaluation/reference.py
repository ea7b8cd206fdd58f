"""`Reference` does the work on the real images once; `evaluate` and `find_duplicates` are the one-call forms."""

import dataclasses
import datetime
import functools
from typing import Any

import torch
from torch import nn

from gpucopy import distributed
from gpucopy.backbones.embedder import Embedder
from gpucopy.copies.detector import CopyRateResult
from gpucopy.embedding.embedded import Embedded
from gpucopy.embedding.opening import open_role
from gpucopy.embedding.pipeline import embed_divided, make_embedder
from gpucopy.embedding.shares import divided, for_showing, gathered
from gpucopy.evaluation import inputs, records
from gpucopy.evaluation.assemble import assemble, find_copies
from gpucopy.evaluation.real_side import RealSide
from gpucopy.features import check_dimensions, place
from gpucopy.hardware import pick_device
from gpucopy.report.duplicates import PICTURED_CLUSTERS, PICTURED_LEAKS, PICTURED_MEMBERS, Duplicates
from gpucopy.report.findings import PageMaterial, Pair, Run
from gpucopy.report.result import Report
from gpucopy.search import check_backend
from gpucopy.settings import DEFAULT_BACKBONE, Settings
from gpucopy.sources.reader import Reader
from gpucopy.storage import PathLike, load_tensors, save_tensors

FORMAT, VERSION = "gpucopy-reference", 2
_SAVED_OPTIONS = (
    *("weights", "input_size", "input_channels", "input_mean", "input_std"),
    *("value_range", "resize", "crop", "cells", "pca_dim", "seed", "quality", "audit_train"),
)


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
        self.settings, self._backbone = Settings.from_options(options), backbone
        self.device = pick_device(self.settings.device or (backbone.device if isinstance(backbone, Embedder) else None))
        check_backend(self.settings.backend, self.device)

        given = {"train": train, "heldout": heldout}
        opened = inputs.open_roles(given, self.settings)
        inputs.check_comparable(opened, lambda: self.embedder)
        self.origins = {role: inputs.describe(given[role]) for role in opened}  # as reports name the data
        self.train = self._on_device(divided(self._embed(opened["train"]), distributed.current()))
        self.heldout = self._embed_whole(opened["heldout"]) if "heldout" in opened else None
        self._real = RealSide(self.train, self.heldout, self.settings, self.device)

    @functools.cached_property
    def embedder(self) -> Embedder:
        return make_embedder(self._backbone, self.settings)

    def prepare(self) -> None:
        """Do now the work on the real images that would otherwise wait for the first samples."""
        if self._real.ct:
            _ = self._real.ct.partition
        _ = self._real.detector().controls

    def hide_progress(self) -> None:
        """Show no more progress bars."""
        self.settings = dataclasses.replace(self.settings, progress=False)

    def embed(self, generated: Any) -> Embedded:
        """Samples, checked against this reference and embedded. `evaluate` takes the result as it is."""
        opened = open_role(generated, "generated", self.settings)
        inputs.check_comparable({"train": self.train, "generated": opened}, lambda: self.embedder)
        samples = self._embed_whole(opened)
        check_dimensions(train=self.train.features.shape[1], generated=samples.features.shape[1])
        return samples

    def _embed(self, opened: Reader | Embedded) -> Embedded:
        return embed_divided(opened, self.embedder, self.settings) if isinstance(opened, Reader) else opened

    def _embed_whole(self, opened: Reader | Embedded) -> Embedded:
        """Only the training set stays divided among the ranks."""
        return self._on_device(gathered(self._embed(opened)))

    def _on_device(self, images: Embedded) -> Embedded:
        return dataclasses.replace(images, features=place(images.features, self.device))

    def evaluate(self, generated: Any, groups: Any = None, origin: str | None = None) -> Report:
        """`groups` is as in `gpucopy.evaluate`. `origin` is what the report calls the samples, if not their path."""
        opened = open_role(generated, "generated", self.settings)
        labels = inputs.read_groups(groups, opened)
        samples = self.embed(opened)
        labels = inputs.read_groups(labels, samples)  # a stream's length is known only now

        run = self._run(generated=origin or inputs.describe(generated))
        report = assemble(samples, self._real, labels, self._logits(samples), run)
        return report.private() if self.settings.private else report

    def _logits(self, samples: Embedded) -> torch.Tensor | None:
        """For the Inception Score. No backbone is built just for that."""
        has_embedder = "embedder" in vars(self) or isinstance(self._backbone, Embedder)
        if self.settings.quality and has_embedder and self.embedder.has_logits and samples.made_by:
            return self.embedder.logits(samples.features)
        return None

    def find_copies(self, generated: Any) -> CopyRateResult:
        """The copies alone, without a report's other statistics. They are numbered by row, not by position."""
        return find_copies(self.embed(generated), self._real)

    def find_leaks(self) -> tuple[Pair, ...]:
        """The held-out images that duplicate a training image, closest first."""
        leaks = self._real.leaks
        return records.pairs_by_score(self.heldout, self.train, leaks) if self.heldout and leaks else ()

    def find_duplicates(self) -> Duplicates:
        """The duplicates within the training set, and the held-out images that duplicate a training image."""
        clusters = self._real.clusters
        redundant = {row for rows in clusters for row in rows[1:]}
        sets = {"train": self.train, "heldout": self.heldout}
        positions, leaks = [list(map(self.train.position, rows)) for rows in clusters], self.find_leaks()
        pictured = [position for cluster in positions[:PICTURED_CLUSTERS] for position in cluster[:PICTURED_MEMBERS]]
        pictured += [leak.source for leak in leaks[:PICTURED_LEAKS]]
        shown = sets | {"train": for_showing(self.train, pictured)}
        found = Duplicates(
            clusters=positions,
            leaks=leaks,
            kept=tuple(self.train.position(row) for row in range(len(self.train)) if row not in redundant),
            names={self.train.position(row): self.train.name(row) for rows in clusters for row in rows},
            counts={role: len(images) if images else 0 for role, images in sets.items()},
            skipped={role: images.skipped for role, images in sets.items() if images and images.skipped},
            run=self._run(),
            page=PageMaterial({role: images for role, images in shown.items() if images is not None}),
        )
        return found.private() if self.settings.private else found

    def _run(self, **origins: str) -> Run:
        return Run(self.settings.run_name, datetime.date.today().isoformat(), origins | self.origins)

    def save(self, path: PathLike) -> None:
        """Write the features, small pictures, names and options to one safetensors file."""
        tensors: dict[str, torch.Tensor] = {}
        options = {name: getattr(self.settings, name) for name in _SAVED_OPTIONS}
        header: dict[str, Any] = {"options": options, "origins": self.origins}
        for role, images in ("train", self.train), ("heldout", self.heldout):
            if images:
                packed, header[role] = gathered(images).pack(f"{role}.")
                tensors |= packed
        save_tensors(path, FORMAT, VERSION, tensors, header)

    @classmethod
    def load(cls, path: PathLike, *, backbone: str | nn.Module | None = None, **options: Any) -> "Reference":
        """Read what `save` wrote. Give `backbone` again if it was your own module; `options` override the saved."""
        tensors, header = load_tensors(path, FORMAT, VERSION)
        roles = [role for role in ("train", "heldout") if role in header]
        sets = {role: Embedded.unpack(tensors, header[role], f"{role}.") for role in roles}
        saved_backbone = (sets["train"].made_by or {}).get("backbone", DEFAULT_BACKBONE)
        backbone = saved_backbone if backbone is None else backbone
        reference = cls(**sets, backbone=backbone, **header["options"] | options)
        reference.origins = header.get("origins", dict.fromkeys(roles, inputs.describe(path)))
        return reference


def evaluate(
    generated: Any,
    *,
    train: Any,
    heldout: Any = None,
    groups: Any = None,
    backbone: str | nn.Module = DEFAULT_BACKBONE,
    **options: Any,
) -> Report:
    """Does the generator of `generated` copy `train`? Without `heldout` there is a copy rate but no C_T.

    `groups` holds a label for each sample, such as its class or prompt, and each label then gets its own rate. It may
    also say where the labels are: "folders", "dataset", "captions", "auto", or the path of a file. The other
    arguments are those of `Reference`. Every set is opened and checked before any is embedded.

    >>> train, heldout, fresh = torch.rand(3, 200, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    >>> report = evaluate(torch.cat([train[:20], fresh[20:]]), train=train, heldout=heldout, backbone="pixels")
    >>> report.verdict, report.copy_rate
    ('copying', 0.1)
    """
    settings = Settings.from_options(options)
    given = {"generated": generated, "train": train, "heldout": heldout}
    opened = inputs.open_roles(given, settings)
    samples = opened.get("generated") or open_role(generated, "generated", settings)
    labels = inputs.read_groups(groups, samples)
    if any(isinstance(data, Reader) for data in opened.values()):
        backbone = make_embedder(backbone, settings)
    inputs.check_comparable(opened, lambda: make_embedder(backbone, settings))

    reference = Reference(train=opened["train"], heldout=opened.get("heldout"), backbone=backbone, **options)
    reference.origins = {role: inputs.describe(given[role]) for role in reference.origins}
    return reference.evaluate(samples, labels, origin=inputs.describe(generated))


def find_duplicates(
    images: Any, *, heldout: Any = None, backbone: str | nn.Module = DEFAULT_BACKBONE, **options: Any
) -> Duplicates:
    """The clusters of duplicates among `images`, and the images of `heldout` that duplicate one of them.

    A duplicate is the same picture, though it may be re-saved, resized, recoloured, cropped or mirrored. The
    arguments are those of `Reference`.

    >>> images = torch.rand(50, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    >>> find_duplicates(torch.cat([images, images[7:8].flip(3)]), backbone="pixels").clusters
    [[7, 50]]
    """
    return Reference(train=images, heldout=heldout, backbone=backbone, **options).find_duplicates()
