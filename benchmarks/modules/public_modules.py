"""Nine modules that call their model and their loss as Lightning's examples and tutorials do.

The networks are smaller and the data is synthetic. Each irregularity of a step, such as a direct call of
`forward` or a loss with swapped arguments, is in the original, and is what the case tests.
"""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.demos import Transformer
from torch import nn
from torchmetrics import Accuracy

from benchmarks.modules.public_cases import (
    VALIDATION_ROWS,
    FitResult,
    compute_expected_accuracy,
    compute_expected_r2,
    create_loaders,
    create_tensor_loaders,
    fit_module,
)
from benchmarks.shared import networks

IGNORE_INDEX = 250


def generate_images(class_count, channel_count=1, sample_count=1000, noise_sigma=0.3):
    """Return 16x16 images and their labels. Each class is a smooth pattern, to which noise is added."""
    patterns = F.interpolate(torch.rand(class_count, channel_count, 4, 4), (16, 16), mode="bilinear")
    labels = torch.randint(class_count, (sample_count,))
    noise = noise_sigma * torch.randn(sample_count, channel_count, 16, 16)
    return (patterns[labels] + noise).clamp(0, 1), labels


def build_mlp(in_features, out_features):
    return nn.Sequential(nn.Linear(in_features, 64), nn.ReLU(), nn.Linear(64, out_features))


def build_convnet():
    def build_block(in_channels, out_channels):
        convolution = nn.Conv2d(in_channels, out_channels, 3, 2, 1)
        return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))

    return nn.Sequential(build_block(3, 16), build_block(16, 32), nn.AdaptiveAvgPool2d(1))


class SharedStepModule(L.LightningModule):
    """Both steps call `compute_loss(batch)`. There is no `forward`, as some of the originals have none."""

    learning_rate = 3e-3

    def training_step(self, batch, batch_index):
        return self.compute_loss(batch)

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.compute_loss(batch))

    def configure_optimizers(self):
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.Adam(parameters, self.learning_rate)


class Autoencoder(SharedStepModule):
    def __init__(self):
        super().__init__()
        self.encoder = build_mlp(256, 3)
        self.decoder = build_mlp(3, 256)

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def compute_loss(self, batch):
        images, _ = batch
        pixels = images.view(len(images), -1)
        return F.mse_loss(pixels, self(pixels))


def fit_autoencoder(trainer_options):
    images, labels = generate_images(4, noise_sigma=0.1)
    module = fit_module(Autoencoder(), create_tensor_loaders(images, labels), trainer_options)
    pixels = images[VALIDATION_ROWS].flatten(1)
    return FitResult(module, compute_expected_r2(pixels, module(pixels).detach()))


class LanguageModel(SharedStepModule):
    def __init__(self):
        super().__init__()
        self.model = Transformer(vocab_size=30, ninp=16, nhid=32, nlayers=1)

    def compute_loss(self, batch):
        tokens, next_tokens = batch
        return F.nll_loss(self.model(tokens, next_tokens), next_tokens.view(-1))


def fit_language_model(trainer_options):
    sequences = torch.randint(1, 4, (600, 13)).cumsum(1).add(torch.randint(30, (600, 1))) % 30
    tokens = sequences[:, :-1]
    next_tokens = sequences[:, 1:]
    loaders = create_tensor_loaders(tokens, next_tokens)
    module = fit_module(LanguageModel(), loaders, trainer_options, gradient_clip_val=0.25)
    predictions = module.model(tokens[VALIDATION_ROWS], next_tokens[VALIDATION_ROWS]).argmax(1)
    return FitResult(module, compute_expected_accuracy(next_tokens[VALIDATION_ROWS], predictions))


class BackboneClassifier(SharedStepModule):
    learning_rate = 1e-3

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Flatten(), *build_mlp(256, 10), nn.ReLU())

    def forward(self, x):
        return self.backbone(x)

    def compute_loss(self, batch):
        images, labels = batch
        return F.cross_entropy(self(images), labels)


def fit_backbone_classifier(trainer_options):
    images, labels = generate_images(10)
    module = fit_module(BackboneClassifier(), create_tensor_loaders(images, labels), trainer_options)
    predictions = module(images[VALIDATION_ROWS]).argmax(1)
    return FitResult(module, compute_expected_accuracy(labels[VALIDATION_ROWS], predictions))


class GradualUnfreezing(BaseFinetuning):
    """Unfreezes one more block at each epoch after the first, starting with the last block."""

    def freeze_before_training(self, module):
        self.freeze(module.extractor, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch in (1, 2):
            self.unfreeze_and_add_param_group(module.extractor[2 - epoch], optimizer, train_bn=False)


class TransferLearningModel(SharedStepModule):
    learning_rate = 1e-2

    def __init__(self):
        super().__init__()
        self.extractor = build_convnet()
        self.head = build_mlp(32, 1)
        self.criterion = F.binary_cross_entropy_with_logits
        self.accuracy = Accuracy("binary")

    def forward(self, x):
        return self.head(self.extractor(x).squeeze(-1).squeeze(-1))

    def compute_loss(self, batch):
        images, labels = batch
        logits = self.forward(images)
        labels = labels.view(-1, 1).type_as(images)
        self.log("accuracy", self.accuracy(torch.sigmoid(logits), labels.int()))
        return self.criterion(input=logits, target=labels)


def fit_transfer_learning_model(trainer_options):
    images, labels = generate_images(2, channel_count=3)
    module = fit_module(
        TransferLearningModel(),
        create_tensor_loaders(images, labels),
        trainer_options,
        callbacks=[GradualUnfreezing(), *trainer_options["callbacks"]],
        num_sanity_val_steps=0,
    )
    predictions = module(images[VALIDATION_ROWS]) > 0
    return FitResult(module, compute_expected_accuracy(labels[VALIDATION_ROWS], predictions))


class Segmenter(SharedStepModule):
    def __init__(self, train_loader, validation_loader):
        super().__init__()
        self.network = networks.UNet(3, width=8)
        self.train_loader = train_loader
        self.validation_loader = validation_loader

    def forward(self, x):
        return self.network(x)

    def compute_loss(self, batch):
        images, masks = batch
        return F.cross_entropy(self(images.float()), masks.long(), ignore_index=IGNORE_INDEX)

    def training_step(self, batch, batch_index):
        return {"loss": self.compute_loss(batch)}

    def train_dataloader(self):
        return self.train_loader

    def val_dataloader(self):
        return self.validation_loader


def fit_segmenter(trainer_options):
    images = F.interpolate(torch.randn(500, 3, 4, 4), (16, 16), mode="bilinear")
    masks = images.argmax(1).masked_fill(images.amax(1) < 0, IGNORE_INDEX).byte()
    module = fit_module(Segmenter(*create_tensor_loaders(images, masks)), (), trainer_options)
    labels = masks[VALIDATION_ROWS]
    predictions = module(images[VALIDATION_ROWS]).argmax(1)
    is_labelled = labels != IGNORE_INDEX
    return FitResult(module, compute_expected_accuracy(labels[is_labelled], predictions[is_labelled]))


class CosFace(SharedStepModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Flatten(), *build_mlp(256, 16))
        self.centroids = nn.Parameter(torch.randn(4, 16))

    def forward(self, x):
        return self.network(x)

    def compute_loss(self, batch):
        images, labels = batch
        cosines = F.normalize(self(images)) @ F.normalize(self.centroids).T
        return F.cross_entropy(16 * (cosines - 0.2 * F.one_hot(labels, 4)), labels)


def fit_cosface(trainer_options):
    module = CosFace()
    loaders = create_tensor_loaders(*generate_images(4))
    return FitResult(fit_module(module, loaders, trainer_options))


class TwoViewDataset(torch.utils.data.Dataset):
    """Yields two randomly translated views of each image, and its label."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        image, label = self.samples[index]
        return [image.roll(torch.randint(-2, 3, (2,)).tolist(), (1, 2)) for _ in range(2)], label


class SimCLR(SharedStepModule):
    def __init__(self):
        super().__init__()
        self.convnet = nn.Sequential(*build_convnet(), nn.Flatten(), *build_mlp(32, 16))

    def compute_loss(self, batch):
        views, _ = batch
        embeddings = self.convnet(torch.cat(views))
        similarity = F.cosine_similarity(embeddings[:, None], embeddings[None], dim=-1) / 0.07
        is_diagonal = torch.eye(len(embeddings), dtype=torch.bool, device=embeddings.device)
        is_positive_pair = is_diagonal.roll(len(embeddings) // 2, 0)
        similarity.masked_fill_(is_diagonal, -1e15)
        return (similarity.logsumexp(1) - similarity[is_positive_pair]).mean()


def fit_simclr(trainer_options):
    def create_loader(samples, batch_size, shuffle=False):
        return torch.utils.data.DataLoader(TwoViewDataset(samples), batch_size, shuffle)

    samples = list(zip(*generate_images(10, channel_count=3, sample_count=600), strict=True))
    return FitResult(fit_module(SimCLR(), create_loaders(samples, create_loader), trainer_options))


class SequenceReverser(SharedStepModule):
    learning_rate = 1e-2

    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(10, 32)
        self.head = build_mlp(32, 10)
        self.encoder = nn.TransformerEncoderLayer(32, 1, 64, dropout=0.0, batch_first=True)
        self.register_buffer("positional_encoding", torch.randn(8, 32), persistent=False)

    def forward(self, x, mask=None, add_positional_encoding=True):
        x = self.embedding(x)
        if add_positional_encoding:
            x = x + self.positional_encoding
        return self.head(self.encoder(x, mask))

    def compute_loss(self, batch):
        tokens, labels = batch
        logits = self.forward(F.one_hot(tokens, 10).float(), add_positional_encoding=True)
        return F.cross_entropy(logits.view(-1, 10), labels.view(-1))


def fit_sequence_reverser(trainer_options):
    tokens = torch.randint(10, (1000, 8))
    labels = tokens.flip(1)
    loaders = create_tensor_loaders(tokens, labels)
    module = fit_module(SequenceReverser(), loaders, trainer_options, gradient_clip_val=5)
    predictions = module(F.one_hot(tokens[VALIDATION_ROWS]).float()).argmax(2)
    return FitResult(module, compute_expected_accuracy(labels[VALIDATION_ROWS], predictions))


class GraphNetwork(nn.Module):
    def __init__(self):
        from benchmarks.shared import geometric

        super().__init__()
        self.conv1 = geometric.nn.GraphConv(7, 32)
        self.conv2 = geometric.nn.GraphConv(32, 32)
        self.pool = geometric.nn.global_mean_pool
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(32, 1))

    def forward(self, x, edge_index, graph_indices):
        x = self.conv2(self.conv1(x, edge_index).relu(), edge_index)
        return self.head(self.pool(x, graph_indices))


class GraphClassifier(SharedStepModule):
    def __init__(self):
        super().__init__()
        self.model = GraphNetwork()
        self.criterion = nn.BCEWithLogitsLoss()

    def forward(self, data, mode="train"):
        logits = self.model(data.x, data.edge_index, data.batch).squeeze(-1)
        data.y = data.y.float()
        return self.criterion(logits, data.y), ((logits > 0) == data.y).float().mean()

    def training_step(self, batch, batch_index):
        return self.forward(batch, mode="train")[0]

    def validation_step(self, batch, batch_index):
        self.log("val_accuracy", self.forward(batch, mode="val")[1], batch_size=batch.num_graphs)


def fit_graph_classifier(trainer_options):
    from benchmarks.shared.geometric import Batch, Data, DataLoader

    graphs = []
    for node_count in torch.randint(10, 30, (600,)).tolist():
        label = node_count % 2
        features = torch.randn(node_count, 7) + label / 4
        graphs.append(Data(features, torch.randint(node_count, (2, 2 * node_count)), y=label))
    module = fit_module(GraphClassifier(), create_loaders(graphs, DataLoader), trainer_options)
    batch = Batch.from_data_list(graphs[VALIDATION_ROWS])
    predictions = module.model(batch.x, batch.edge_index, batch.batch) > 0
    return FitResult(module, compute_expected_accuracy(batch.y, predictions))


CASES = {
    "autoencoder": fit_autoencoder,
    "language_model": fit_language_model,
    "backbone_classifier": fit_backbone_classifier,
    "fine_tuning": fit_transfer_learning_model,
    "unet": fit_segmenter,
    "metric_learning": fit_cosface,
    "simclr": fit_simclr,
    "one_hot_tokens": fit_sequence_reverser,
    "graph_loss": fit_graph_classifier,
}
