"""DDP with two processes, which split the callbacks' work, log the same values and stop together."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisegrad import NoiseGradMonitor


class QuadrantClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 4))
        self.loss = nn.CrossEntropyLoss()

    def forward(self, points):
        return self.net(points)

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def create_loader(sample_count):
    points = torch.randn(sample_count, 2)
    quadrants = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)
    return DataLoader(TensorDataset(points, quadrants), 32)


if __name__ == "__main__":
    pl.seed_everything(0)
    monitor = NoiseGradMonitor(unusual=4 * torch.randn(200, 2))
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=[monitor])
    trainer.fit(QuadrantClassifier(), create_loader(1000), create_loader(301))
    print(f"rank {trainer.global_rank}: Fisher AUC {trainer.callback_metrics['fisher/auc']:.4f}")
