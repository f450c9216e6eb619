"""Fine-tune a pretrained ResNet-18 on photographs, export its detector, and scan new ones. Needs timm.

    python examples/photos.py DIRECTORY [--unusual OOD_DIRECTORY] [--scan NEW_DIRECTORY]

DIRECTORY has a subdirectory for each class.
"""

import argparse

import pytorch_lightning as pl
import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, random_split
from torchvision.datasets import ImageFolder

from lightning_noisegrad import NoiseGradMonitor, UnusualInputDetector


class PhotoClassifier(pl.LightningModule):
    def __init__(self, class_count):
        super().__init__()
        self.net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=class_count)

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-4)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("directory")
parser.add_argument("--unusual", help="out-of-distribution photographs; mild corruptions by default")
parser.add_argument("--scan", help="new photographs to score with the fitted detector")
parser.add_argument("--epochs", type=int, default=3, help="3 by default")
parser.add_argument("--run", help="an earlier run's log directory, whose detector is used without training")
options = parser.parse_args()

pl.seed_everything(0)
photos = ImageFolder(options.directory, timm.data.create_transform(224))
model = PhotoClassifier(len(photos.classes))
if options.run:
    detector = UnusualInputDetector.from_run(options.run, model)
else:
    train_data, val_data = random_split(photos, [0.7, 0.3])
    val_loader = DataLoader(val_data, 16)
    monitor = NoiseGradMonitor(options.unusual)
    trainer = pl.Trainer(max_epochs=options.epochs, callbacks=[monitor], log_every_n_steps=1)
    trainer.fit(model, DataLoader(train_data, 16, shuffle=True), val_loader)

    detector = monitor.detector
    example_images, _ = next(iter(val_loader))
    dynamic_batch_size = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(
        detector.for_serving(), (example_images,), dynamic_shapes=dynamic_batch_size
    )
    torch.export.save(program, "detector.pt2")
    print("detector.pt2 maps a batch of photographs to their logits and their unusualness.")
if options.scan:
    print(detector.scan(options.scan, transform=photos.transform))
