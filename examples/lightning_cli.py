"""A LightningCLI script that knows nothing of offloading. The YAML file alone switches it on.

    python examples/lightning_cli.py fit --config examples/lightning_cli.yaml

Needs `pip install lightning 'jsonargparse[signatures]<5'`.
"""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from torch import Tensor, nn
from torch.utils.data import DataLoader


class Autoencoder(LightningModule):
    def __init__(self, width: int = 64, depth: int = 24) -> None:
        super().__init__()
        self.width = width
        blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.layers = nn.Sequential(*blocks)

    def training_step(self, batch: Tensor) -> Tensor:
        loss = nn.functional.mse_loss(self.layers(batch), batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(torch.randn(64, 1024, self.width), batch_size=8)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    LightningCLI(Autoencoder)
