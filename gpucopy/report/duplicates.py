"""The duplicates in a set of images, and its leaks into a held-out set."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from gpucopy.report import page
from gpucopy.report.findings import PageMaterial, Pair, Run, unnamed_skips
from gpucopy.report.pictures import encode_pictures
from gpucopy.report.summary import counted, percent
from gpucopy.storage import PathLike, to_csv, write_files

PICTURED_CLUSTERS, PICTURED_MEMBERS, PICTURED_LEAKS = 100, 6, 60


@dataclass(frozen=True, repr=False)
class Duplicates:
    """`print` it for a summary, and `save` it for the page and the tables."""

    clusters: list[list[int]]  # positions, largest cluster first; in each, the image to keep comes first
    leaks: tuple[Pair, ...]  # held-out images, each with the image that it duplicates
    kept: tuple[int, ...]  # the positions of the set without its duplicates
    names: dict[int, str]  # of the clusters' members, by position
    counts: dict[str, int]  # of "train", which is the set itself, and of "heldout"
    skipped: dict[str, dict[str, str]]
    run: Run = field(default_factory=Run, compare=False)
    page: PageMaterial = field(default_factory=PageMaterial, compare=False)

    def sentences(self) -> list[str]:
        total, members = counted(self.counts["train"], "image"), len(self.names)
        lines = [f"No duplicates were found among {total}."]
        if self.clusters:
            clusters, removed = counted(len(self.clusters), "cluster"), members - len(self.clusters)
            lines = [f"{members:,} of {total} are duplicates, in {clusters}. Keeping one of each removes {removed:,}."]
        if heldout := self.counts["heldout"]:
            share = percent(len(self.leaks) / heldout)
            lines.append(f"Held-out images that also occur in the set: {len(self.leaks):,} of {heldout:,} ({share}).")
        if skipped := sum(map(len, self.skipped.values())):
            lines.append(f"Skipped as corrupt: {counted(skipped, 'image')}.")
        return lines

    def __repr__(self) -> str:
        return "\n".join(self.sentences())

    def _repr_html_(self) -> str:
        return page.in_frame(self.to_html())

    def private(self) -> "Duplicates":
        """The same result with no picture, and with positions in place of names."""
        return dataclasses.replace(
            self,
            leaks=tuple(dataclasses.replace(leak, name="", source_name="") for leak in self.leaks),
            names=dict.fromkeys(self.names, ""),
            skipped={role: unnamed_skips(len(skipped)) for role, skipped in self.skipped.items()},
            run=Run(self.run.title, self.run.date),
            page=PageMaterial(),
        )

    def to_html(self) -> str:
        clusters, leaks = self.clusters[:PICTURED_CLUSTERS], self.leaks[:PICTURED_LEAKS]
        wanted = [("train", position) for cluster in clusters for position in cluster[:PICTURED_MEMBERS]]
        wanted += [key for leak in leaks for key in (("heldout", leak.index), ("train", leak.source))]
        pictures = encode_pictures(self.page.images, wanted)
        shown = {"clusters": clusters, "members": PICTURED_MEMBERS, "leaks": leaks}
        return page.render("duplicates.html", found=self, pictures=pictures, **shown)

    def save(self, folder: PathLike, private: bool = False) -> None:
        """Write duplicates.html, duplicates.csv and leaks.csv. With `private`, they show and name no image."""
        found = self.private() if private else self
        members: list[dict[str, Any]] = [
            {"cluster": number, "index": position, "name": found.names[position], "keep": position == cluster[0]}
            for number, cluster in enumerate(found.clusters)
            for position in cluster
        ]
        texts = {
            "duplicates.html": found.to_html(),
            "duplicates.csv": to_csv(["cluster", "index", "name", "keep"], members),
            "leaks.csv": to_csv(["index", "name", "source", "source_name", "score"], map(vars, found.leaks)),
        }
        write_files(folder, texts)
