"""Export a model and its out-of-distribution detector to ONNX, and run the file.

Needs scikit-learn, onnxscript and onnxruntime.
"""

import json

import onnxruntime
import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_noisegrad import NoiseGradMonitor


class DigitClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.003)


pl.seed_everything(0)
digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32)
dataset = TensorDataset(images, torch.tensor(digits.target))
train_data, val_data, test_data = random_split(dataset, [0.5, 0.3, 0.2])

monitor = NoiseGradMonitor(unusual=1 - images[val_data.indices])
trainer = pl.Trainer(max_epochs=5, callbacks=[monitor])
trainer.fit(DigitClassifier(), DataLoader(train_data, 16, shuffle=True), DataLoader(val_data, 100))

monitor.detector.for_serving().to_onnx("digits.onnx", images[:2])

# The server needs neither PyTorch nor this package.
session = onnxruntime.InferenceSession("digits.onnx")
test_images = images[test_data.indices]
thresholds = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
threshold = thresholds["0.05"]  # for a false positive rate of 5%
for name, inputs in (("in-distribution", test_images), ("inverted", 1 - test_images)):
    logits, unusualness = session.run(["logits", "unusualness"], {"inputs": inputs.numpy()})
    print(f"{name} digits flagged: {(unusualness > threshold).mean():.0%}")
