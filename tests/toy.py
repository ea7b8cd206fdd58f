"""A Lightning model whose samples copy a known share of its training images, which is one of its weights."""

import json
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gpucopy.cli import main
from tests.images import scenes

TRAIN, HELDOUT, FRESH = (torch.from_numpy(scenes(1500)).permute(0, 3, 1, 2) / 255).split([300, 200, 1000])


class Copying:
    """The share grows by `growth` at every step, ten steps an epoch."""

    def __init__(self, share: float = 0.0, growth: float = 0.0):
        super().__init__()
        self.save_hyperparameters()
        self.share = nn.Parameter(torch.tensor(share))
        self.net = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(3072, 4), nn.BatchNorm1d(4))

    def training_step(self, batch):
        return (
            1e-3 * self.net(batch[0] + torch.randn_like(batch[0]))[0].square().sum() - self.hparams.growth * self.share
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

    def train_dataloader(self):
        return DataLoader(TensorDataset(TRAIN), 30, shuffle=True)

    def sample(self, count):
        assert not self.training
        self.net(TRAIN[:2].to(self.device))  # would move the running statistics in train mode
        copies = max(0, round(count * self.share.item()))
        images = torch.cat(
            [TRAIN[torch.randperm(len(TRAIN))[:copies]], FRESH[torch.randperm(len(FRESH))[: count - copies]]]
        )
        return images.to(self.device)


class Validating:
    def validation_step(self, batch):
        pass

    def val_dataloader(self):
        return DataLoader(TensorDataset(HELDOUT), 64)


class Toy(Copying, LightningModule):
    def __init__(self, share: float = 0.0, growth: float = 0.0):
        super().__init__(share, growth)


class ValidatingToy(Validating, Toy):
    pass


def sample(model, count):
    return model.sample(count)


def sweep(*options, run="run", train="train.npy"):
    """Runs `gpucopy checkpoints` in the current folder. Returns its exit status and its table's rows.

    The training images are TRAIN, unless the test has saved fewer as train.npy.
    """
    if not Path("train.npy").exists():
        np.save("train.npy", TRAIN)
    quick = ["--backbone=pixels", "--num-samples=100", "--quality=false", "--audit-train=false"]
    status = main(["checkpoints", run, "--train", train, *quick, *options])
    table = Path("gpucopy-checkpoints/checkpoints.json")
    return status, json.loads(table.read_text())["checkpoints"] if table.exists() else []
