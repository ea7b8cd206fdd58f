"""The built-in generators. Each is a function of (data, count, rng) and its own arguments, as a user's is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpucopy.bench import planting
from gpucopy.bench.data import Data, read_all
from gpucopy.bench.moons import copying_mixture
from gpucopy.bench.vae import VAE, train_vae
from gpucopy.errors import InputError
from gpucopy.randomness import seeded
from gpucopy.settings import check_choice

Rng = np.random.Generator


@dataclass(frozen=True)
class Draw:
    samples: Any
    sources: np.ndarray | None = None  # if known: each sample's training image, or −1
    log_likelihood: Callable[[np.ndarray], float] | None = None  # the model's mean over some real data


def _pick(pool: np.ndarray, count: int, rng: Rng) -> np.ndarray:
    if count > len(pool):
        raise InputError(f"num_samples is {count}, but this generator has only {len(pool)} images to draw from")
    return pool[rng.choice(len(pool), count, replace=False)]


def _altered(images: np.ndarray, distortion: str, rng: Rng) -> np.ndarray:
    """Every image with the distortion."""
    if distortion == "exact":
        return images
    return planting.plant(images, images, 1, distortion, rng).images


def unseen(data: Data, count: int, rng: Rng, kind: str = "plain", distortion: str = "exact") -> Draw:
    """Real images that were not trained on, so none is a copy. "typical" and "one class" may give fewer."""
    check_choice("an unseen generator's kind", kind, ("plain", "typical", "one class", "blended", "ten repeated"))
    pool = data.unseen
    if kind == "typical":
        features, labels = data.unseen_features.cpu().numpy(), data.unseen_labels
        distances = np.linalg.norm(features - planting.class_means(features, labels), axis=1)
        nearest_fifth = distances.argsort()[: len(pool) // 5]
        pool = pool[nearest_fifth]
    elif kind == "one class":
        pool = pool[data.unseen_labels == rng.choice(data.unseen_labels)]
    elif kind == "blended":
        pool = planting.blend_toward_class_mean(pool, data.unseen_labels, 0.5)
    elif kind == "ten repeated":
        pool = _pick(pool, 10, rng)[np.arange(count) % 10]
    picked = _pick(pool, min(count, len(pool)), rng)
    return Draw(_altered(picked, distortion, rng), sources=np.full(len(picked), -1))


def planted(
    data: Data,
    count: int,
    rng: Rng,
    share: float,
    distortion: str = "exact",
    among: str | None = None,
    others: str = "exact",
    sources: int | None = None,
) -> Draw:
    """Altered training images among unseen ones, or among the samples at `among`, which get the distortion `others`.

    The copies are of distinct images, or of just `sources` different ones.
    """
    pool = data.remember(among, lambda: read_all(among, "generated", data.settings)) if among else data.unseen
    copied = rng.choice(len(data.train), sources, replace=False).tolist() if sources else None
    not_copies = _altered(_pick(pool, count, rng), others, rng)
    mixed = planting.plant(not_copies, data.train, share, distortion, rng, copied)
    return Draw(mixed.images, mixed.sources)


def moons_mixture(data: Data, count: int, rng: Rng, rho: float) -> Draw:
    return Draw(copying_mixture(data.train, rho, count, rng))


def _as_vectors(points: np.ndarray) -> torch.Tensor:
    """(n, d): features as they are, and images flattened to values in [0, 1], with one channel if all are grey."""
    if points.dtype != np.uint8:
        return torch.from_numpy(points).double()
    first_channel = points[..., :1]
    is_grey = (points[..., 1:] == first_channel).all()
    return torch.from_numpy(first_channel if is_grey else points).flatten(1) / 255


def _shaped_like(train: np.ndarray, flat: torch.Tensor) -> np.ndarray:
    """The inverse of `_as_vectors`."""
    if train.dtype != np.uint8:
        return flat.numpy()
    height, width = train.shape[1:3]
    pixels = (flat.clamp(0, 1) * 255).round().byte()
    return pixels.view(len(flat), height, width, -1).numpy()


def kde(data: Data, count: int, rng: Rng, sigma: float) -> Draw:
    """A Gaussian kernel density estimate: a training point plus noise."""
    train = data.remember("vectors", lambda: _as_vectors(data.train))

    def log_likelihood(points: np.ndarray) -> float:
        """The mean of log((1/n) Σ_t N(x; t, σ² I))."""
        log_sums = []
        for block in _as_vectors(points).split(256):
            exponents = -torch.cdist(block, train).square() / (2 * sigma**2)
            log_sums.append(exponents.logsumexp(1))
        log_normaliser = math.log(len(train)) + train.shape[1] / 2 * math.log(2 * math.pi * sigma**2)
        return float(torch.cat(log_sums).mean()) - log_normaliser

    noise = torch.from_numpy(rng.normal(0, sigma, (count, train.shape[1])))
    samples = train[rng.integers(0, len(train), count)] + noise
    return Draw(_shaped_like(data.train, samples), log_likelihood=log_likelihood)


def vae(data: Data, count: int, rng: Rng, latent: int, epochs: int = 20) -> Draw:
    """A dense VAE whose width grows with `latent`. It is trained once; its likelihood is the ELBO."""
    device = data.reference.device

    def train() -> VAE:
        return train_vae(_as_vectors(data.train).to(device), latent, epochs)

    model = data.remember(("vae", latent, epochs), train)

    def elbo(points: np.ndarray) -> float:
        with seeded(0), torch.no_grad():
            return float(model.elbo(_as_vectors(points).to(device)))

    codes = torch.from_numpy(rng.standard_normal((count, latent), np.float32)).to(device)
    with torch.no_grad():
        samples = model.decoder(codes).sigmoid()
    return Draw(_shaped_like(data.train, samples.cpu()), log_likelihood=elbo)


BUILT_IN: dict[str, Callable[..., Draw]] = {each.__name__: each for each in (unseen, planted, moons_mixture, kde, vae)}
