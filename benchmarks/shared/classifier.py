"""A minimal LightningModule around a classifier network, and a Trainer that prints nothing."""

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer

from benchmarks.shared.environment import DEVICE


class ClassifierModule(LightningModule):
    """Trains `network` on cross-entropy with Adam, at a constant learning rate or with cosine decay."""

    def __init__(self, network, learning_rate=1e-3, use_cosine_decay=False):
        super().__init__()
        self.network = network
        self.learning_rate = learning_rate
        self.use_cosine_decay = use_cosine_decay

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch, batch_index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_index):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate, fused=True)
        if not self.use_cosine_decay:
            return optimizer
        step_count = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def create_quiet_trainer(**options):
    """Return a Trainer on one device, by default with no logger, checkpoints or progress bar."""
    defaults = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**defaults | options, enable_model_summary=False, accelerator=DEVICE.type, devices=1)
