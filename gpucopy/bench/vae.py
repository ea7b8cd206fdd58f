"""A small dense variational autoencoder, as a generator whose capacity can be varied."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from gpucopy.randomness import seeded


def _layers(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


class VAE(nn.Module):
    def __init__(self, pixels: int, latent: int) -> None:
        super().__init__()
        width = 10 * latent
        self.encoder = _layers(pixels, width, 2 * latent)  # a mean and a log-variance for each latent dimension
        self.decoder = _layers(latent, width, pixels)

    def elbo(self, images: Tensor) -> Tensor:
        """The mean over images (n, pixels) of log p(x|z) − KL(q(z|x) ‖ N(0, I)) (Kingma and Welling 2014)."""
        mean, log_variance = self.encoder(images).chunk(2, 1)
        codes = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        log_likelihood = -binary_cross_entropy_with_logits(self.decoder(codes), images, reduction="sum")
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return (log_likelihood - divergence) / len(images)


def train_vae(images: Tensor, latent: int, epochs: int) -> VAE:
    with seeded(0), torch.enable_grad():
        model = VAE(images.shape[1], latent).to(images.device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        for _ in range(epochs):
            for batch in torch.randperm(len(images), device=images.device).split(256):
                optimizer.zero_grad()
                (-model.elbo(images[batch])).backward()
                optimizer.step()
    return model
