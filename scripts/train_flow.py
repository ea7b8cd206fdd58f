"""A small flow-matching model that memorizes a few hundred images, watched by MemorizationCallback.

python scripts/train_flow.py fit --config configs/train-flow.yaml
"""

import torch
from pytorch_lightning import LightningDataModule, LightningModule
from pytorch_lightning.cli import LightningCLI
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from gpucopy.bench.data import read_all
from gpucopy.settings import Settings

FREQUENCIES = 16  # of the cosines that tell the network the time
BATCH, STEPS_PER_EPOCH = 128, 150


class Flow(LightningModule):
    """Predicts the clean image from a mix of image and noise, and samples by following that prediction."""

    def __init__(self, shape: tuple[int, int, int] = (1, 28, 28), width: int = 512, rate: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.shape, self.rate = shape, rate
        pixels = torch.Size(shape).numel()
        self.read = nn.Linear(pixels, width)
        self.clock = nn.Linear(FREQUENCIES, width)
        self.write = nn.Linear(width, pixels)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(2)
        )

    def forward(self, mixed: Tensor, time: Tensor) -> Tensor:
        """`mixed` is (n, pixels). `time` is (n, 1), and runs from 0 for pure noise to 1 for a clean image."""
        time_features = torch.cos(time * torch.pi * torch.arange(FREQUENCIES, device=self.device))
        hidden = self.read(mixed) + self.clock(time_features)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.write(hidden).tanh()

    def training_step(self, images: Tensor) -> Tensor:
        clean = images.flatten(1) / 127.5 - 1
        time = torch.rand(len(images), 1, device=self.device).square()  # more often at high noise
        mixed = time * clean + (1 - time) * torch.randn_like(clean)
        return (self(mixed, time) - clean).square().mean()

    def sample(self, count: int, steps: int = 30) -> Tensor:
        """Euler steps from noise toward the predicted image. Returns floats in [0, 1]."""
        mixed = torch.randn(count, self.read.in_features, device=self.device)
        for step in range(steps):
            predicted = self(mixed, mixed.new_full((count, 1), step / steps))
            mixed += (predicted - mixed) / (steps - step)
        return (mixed.view(count, *self.shape) + 1) / 2

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.Adam(self.parameters(), self.rate, fused=True)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=1500)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}


class GreyImages(LightningDataModule):
    """The first `count` images of any gpucopy source. An epoch has as many steps, however many they are."""

    def __init__(self, source: str, count: int = 300) -> None:
        super().__init__()
        rgb = read_all(source, "train", Settings())[:count]  # uint8 (count, h, w, 3)
        self.images = torch.from_numpy(rgb[:, None, :, :, 0].copy())  # (count, 1, h, w)

    def train_dataloader(self) -> DataLoader:
        sampler = RandomSampler(self.images, replacement=True, num_samples=STEPS_PER_EPOCH * BATCH)
        return DataLoader(self.images, BATCH, sampler=sampler)


if __name__ == "__main__":
    LightningCLI(Flow, GreyImages)
