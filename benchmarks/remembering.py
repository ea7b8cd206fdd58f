"""An Embedder that never embeds an image twice, since a CPU needs minutes for a set and the rows share most images."""

import hashlib

import torch

import gpucopy


class Remembering(gpucopy.Embedder):
    def __init__(self, backbone, folder, **options):
        super().__init__(backbone, **options)
        self.path = folder / f"remembered-{backbone}.pt"
        self.known = torch.load(self.path, mmap=True) if self.path.exists() else {}
        self.saved = len(self.known)

    def run(self, prepared, tokens=False):
        images = torch.cat(prepared)
        keys = [(hashlib.sha1(image.contiguous().numpy()).hexdigest(), tokens) for image in images]
        if new := [number for number, key in enumerate(keys) if key not in self.known]:
            results = super().run([images[new]], tokens)
            self.known |= {keys[number]: result.clone() for number, result in zip(new, results, strict=True)}
        return torch.stack([self.known[key] for key in keys])

    def save(self):
        if len(self.known) > self.saved:
            torch.save(self.known, draft := self.path.with_suffix(".draft"))
            draft.replace(self.path)


def make_embedder(backbone, folder, **options):
    if backbone == "pixels" or torch.cuda.is_available():
        return gpucopy.Embedder(backbone, **options)
    return Remembering(backbone, folder, **options)
