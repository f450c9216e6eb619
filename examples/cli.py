"""A LightningCLI script that never imports lightning_noisegrad. A preset attaches it:

python examples/cli.py fit --trainer.max_epochs=3 --config callbacks/everything.yaml
"""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def generate_signals(sample_count, burst_frequency=0.8):
    """Return a dataset of noisy low-frequency sine waves. Those of class 1 have a high-frequency burst."""
    time = torch.arange(128.0)
    has_burst = torch.arange(sample_count) % 2
    burst_centers = torch.randint(20, 108, (sample_count, 1))
    envelopes = (-(((time - burst_centers) / 8) ** 2)).exp()
    phases = 6 * torch.rand(sample_count, 1)
    signals = torch.sin(0.1 * time + phases) + 0.1 * torch.randn(sample_count, 128)
    signals += has_burst[:, None] * envelopes * torch.sin(burst_frequency * time)
    return TensorDataset(signals[:, None], has_burst)


class SignalDataModule(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(generate_signals(1000), 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(generate_signals(300), 100)

    def unusual_dataloader(self):
        """Return the out-of-distribution inputs: bursts of another frequency."""
        signals, has_burst = generate_signals(400, burst_frequency=2.5).tensors
        return DataLoader(signals[has_burst == 1], 100)


class BurstClassifier(pl.LightningModule):
    def __init__(self, width: int = 16):
        super().__init__()
        self.filters = nn.Conv1d(1, width, 9)
        self.head = nn.Linear(width, 2)

    def forward(self, signals):
        return self.head(self.filters(signals).relu().amax(2))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


if __name__ == "__main__":
    LightningCLI(BurstClassifier, SignalDataModule, seed_everything_default=0)
