"""A tabular classifier of tumours, with the largest ones as out-of-distribution. Needs scikit-learn.

Its attributions are drawn as bar charts.
"""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_noisegrad import NoiseGradHeatmaps, NoiseGradMonitor


class TumourClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, features):
        return self.net(features).squeeze(1)

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.003)


pl.seed_everything(0)
data = load_breast_cancer()
features = torch.tensor(data.data[:, :10]).float()
labels = torch.tensor(data.target).float()
is_ood = features[:, 0] > 19  # the mean radius
features = (features - features[~is_ood].mean(0)) / features[~is_ood].std(0)
train_data, val_data = random_split(TensorDataset(features[~is_ood], labels[~is_ood]), [0.6, 0.4])
ood_data = TensorDataset(features[is_ood], labels[is_ood])

heatmaps = NoiseGradHeatmaps(
    explainer="integrated_gradients",
    feature_names=list(data.feature_names[:10]),
    class_names=list(data.target_names),
)
monitor = NoiseGradMonitor(unusual={"large tumours": ood_data}, heatmaps=heatmaps)
trainer = pl.Trainer(max_epochs=12, callbacks=[monitor])
trainer.fit(TumourClassifier(), DataLoader(train_data, 32, shuffle=True), DataLoader(val_data, 64))
