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


class Flow(LightningModule):
    """Predicts the clean image from a mix of image and noise, and samples by following that prediction."""

    def __init__(self, shape: tuple[int, int, int] = (1, 28, 28), width: int = 512, rate: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.shape, self.rate, pixels = shape, rate, torch.Size(shape).numel()
        self.read, self.clock, self.write = nn.Linear(pixels, width), nn.Linear(16, width), nn.Linear(width, pixels)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(2)
        )

    def forward(self, mixed: Tensor, time: Tensor) -> Tensor:
        hidden = self.read(mixed) + self.clock(torch.cos(time * torch.pi * torch.arange(16, device=self.device)))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.write(hidden).tanh()

    def training_step(self, images: Tensor) -> Tensor:
        clean, time = images.flatten(1) / 127.5 - 1, torch.rand(len(images), 1, device=self.device).square()
        return (self(time * clean + (1 - time) * torch.randn_like(clean), time) - clean).square().mean()

    def sample(self, count: int, steps: int = 30) -> Tensor:
        mixed = torch.randn(count, self.read.in_features, device=self.device)
        for step in range(steps):
            mixed += (self(mixed, mixed.new_full((count, 1), step / steps)) - mixed) / (steps - step)
        return (mixed.view(count, *self.shape) + 1) / 2

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.Adam(self.parameters(), self.rate, fused=True)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=1500)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}


class GreyImages(LightningDataModule):
    """The first `count` images of any gpucopy source. An epoch is 150 steps, however many they are."""

    def __init__(self, source: str, count: int = 300) -> None:
        super().__init__()
        self.images = torch.from_numpy(read_all(source, "train", Settings())[:count, None, :, :, 0].copy())

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.images, 128, sampler=RandomSampler(self.images, True, 150 * 128))


if __name__ == "__main__":
    LightningCLI(Flow, GreyImages)
