"""The networks that the benchmarks time and train."""

import torch
import torch.nn.functional as F
from torch import nn

RESNET_BLOCK_COUNTS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


def build_mlp(feature_count=30, width=256, class_count=2, dropout=0.0):
    """Return an MLP with two hidden layers."""
    return nn.Sequential(
        nn.Linear(feature_count, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(width, class_count),
    )


def build_lenet(channel_count=1, image_size=28, class_count=10, dropout=0.0, width=16):
    feature_map_size = ((image_size - 4) // 2 - 4) // 2
    return nn.Sequential(
        nn.Conv2d(channel_count, width, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(width, 2 * width, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(2 * width * feature_map_size**2, 128),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(128, class_count),
    )


def build_cnn(image_size, class_count, has_batch_norm, dropout=0.0, channel_count=3):
    """Return three convolutions with max pooling, and two linear layers."""
    layers = []
    for in_channels, out_channels in ((channel_count, 16), (16, 32), (32, 64)):
        layers.append(nn.Conv2d(in_channels, out_channels, 3, padding=1))
        if has_batch_norm:
            layers.append(nn.BatchNorm2d(out_channels))
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Linear(64 * (image_size // 8) ** 2, 64),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(64, class_count),
    )


def _build_conv_block(in_channels, out_channels, kernel_size=3, stride=1, has_relu=True):
    layers = [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    ]
    if has_relu:
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


def _build_head_layers(width, class_count, pool_class=nn.AdaptiveAvgPool2d):
    return [pool_class(1), nn.Flatten(), nn.Linear(width, class_count)]


def build_global_pooling_cnn(stages, class_count, channel_count=3):
    """Return convolutions with BatchNorm, global average pooling and one linear layer.

    Each of `stages` lists the widths of its convolutions. Max pooling separates the stages.
    """
    layers = []
    for widths in stages:
        if layers:
            layers.append(nn.MaxPool2d(2))
        for width in widths:
            layers.append(_build_conv_block(channel_count, width))
            channel_count = width
    return nn.Sequential(*layers, *_build_head_layers(channel_count, class_count))


class ResidualBlock(nn.Module):
    def __init__(self, layers, shortcut=None):
        super().__init__()
        self.body = nn.Sequential(*layers)
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x):
        output = self.body(x)
        output += self.shortcut(x)
        return F.relu(output, inplace=True)


def _build_basic_layers(in_channels, out_channels, stride=1):
    return [
        _build_conv_block(in_channels, out_channels, 3, stride),
        _build_conv_block(out_channels, out_channels, has_relu=False),
    ]


def _build_bottleneck_layers(in_channels, out_channels, stride):
    hidden_channels = out_channels // 4
    return [
        _build_conv_block(in_channels, hidden_channels, 1),
        _build_conv_block(hidden_channels, hidden_channels, 3, stride),
        _build_conv_block(hidden_channels, out_channels, 1, has_relu=False),
    ]


def build_resnet(depth=18, has_imagenet_stem=False, class_count=10, width=64):
    """Return a ResNet of `depth` 18 or 50. The ImageNet stem downsamples by 4, and the CIFAR stem by 1."""
    if has_imagenet_stem:
        layers = [_build_conv_block(3, width, 7, 2), nn.MaxPool2d(3, 2, 1)]
    else:
        layers = [_build_conv_block(3, width)]
    build_body = _build_basic_layers if depth == 18 else _build_bottleneck_layers
    expansion = 1 if depth == 18 else 4
    in_channels = width
    for stage_index, block_count in enumerate(RESNET_BLOCK_COUNTS[depth]):
        out_channels = expansion * width * 2**stage_index
        for block_index in range(block_count):
            stride = 2 if stage_index > 0 and block_index == 0 else 1
            body = build_body(in_channels, out_channels, stride)
            shortcut = None
            if in_channels != out_channels:
                shortcut = _build_conv_block(in_channels, out_channels, 1, stride, has_relu=False)
            layers.append(ResidualBlock(body, shortcut))
            in_channels = out_channels
    return nn.Sequential(*layers, *_build_head_layers(in_channels, class_count))


def build_resnet9(class_count=10, width=64):
    return nn.Sequential(
        _build_conv_block(3, width),
        _build_conv_block(width, 2 * width),
        nn.MaxPool2d(2),
        ResidualBlock(_build_basic_layers(2 * width, 2 * width)),
        _build_conv_block(2 * width, 4 * width),
        nn.MaxPool2d(2),
        _build_conv_block(4 * width, 8 * width),
        nn.MaxPool2d(2),
        ResidualBlock(_build_basic_layers(8 * width, 8 * width)),
        *_build_head_layers(8 * width, class_count, nn.AdaptiveMaxPool2d),
    )


def build_vgg11(class_count=10, width=64):
    layers = []
    in_channels = 3
    for width_factors in ((1,), (2,), (4, 4), (8, 8), (8, 8)):
        for width_factor in width_factors:
            layers.append(_build_conv_block(in_channels, width_factor * width))
            in_channels = width_factor * width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(in_channels, class_count))


def build_depthwise_cnn(class_count=10):
    """Return five depthwise separable convolutions with BatchNorm, as in the first stages of MobileNet."""
    in_channels = 32
    layers = [_build_conv_block(3, in_channels)]
    for out_channels, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1)):
        depthwise = nn.Conv2d(in_channels, in_channels, 3, stride, 1, groups=in_channels, bias=False)
        layers += [depthwise, nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True)]
        layers.append(_build_conv_block(in_channels, out_channels, 1))
        in_channels = out_channels
    return nn.Sequential(*layers, *_build_head_layers(in_channels, class_count))


class TextTransformer(nn.Module):
    """An embedding and an `nn.TransformerEncoder` with 3 layers and 4 heads."""

    def __init__(self, vocabulary_size=2000, width=128, class_count=4):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3)
        self.head = nn.Linear(width, class_count)

    def forward(self, token_ids):
        return self.head(self.encoder(self.embedding(token_ids)).mean(1))


class ViT(nn.Module):
    """A vision transformer of width 192 with 6 blocks, which splits a 32x32 image into 64 tokens."""

    def __init__(self, class_count=10):
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, 192, 4, 4)
        self.position_embedding = nn.Parameter(0.02 * nn.init.normal_(torch.empty(1, 64, 192)))
        block = nn.TransformerEncoderLayer(192, 3, 768, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(block, 6, nn.LayerNorm(192), enable_nested_tensor=False)
        self.head = nn.Linear(192, class_count)

    def forward(self, images):
        tokens = self.patch_embedding(images).flatten(2).mT + self.position_embedding
        return self.head(self.encoder(tokens).mean(1))


class TextLSTM(nn.Module):
    def __init__(self, vocabulary_size=10_000, width=256, class_count=4):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width // 2)
        self.lstm = nn.LSTM(width // 2, width, batch_first=True)
        self.head = nn.Linear(width, class_count)

    def forward(self, token_ids):
        hidden_states, _ = self.lstm(self.embedding(token_ids))
        return self.head(hidden_states.mean(1))


class HuggingFaceClassifier(nn.Module):
    """An untrained Hugging Face classifier that maps one tensor to logits, as the baselines require."""

    def __init__(self, architecture, **config_options):
        super().__init__()
        import transformers

        modality = "Sequence" if architecture == "Bert" else "Image"
        config = getattr(transformers, f"{architecture}Config")(num_labels=10, **config_options)
        self.model = getattr(transformers, f"{architecture}For{modality}Classification")(config)

    def forward(self, inputs):
        return self.model(inputs).logits


def _build_unet_block(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
        nn.Conv2d(out_channels, out_channels, 3, padding=1),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


class UNet(nn.Module):
    """A U-Net with three levels, which upsamples once by a transposed convolution and once bilinearly."""

    def __init__(self, class_count, width=32):
        super().__init__()
        encoder_channels = (3, width), (width, 2 * width), (2 * width, 4 * width)
        decoder_channels = (4 * width, 2 * width), (3 * width, width)
        self.encoder = nn.ModuleList(_build_unet_block(*channels) for channels in encoder_channels)
        self.upsample = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.decoder = nn.ModuleList(_build_unet_block(*channels) for channels in decoder_channels)
        self.head = nn.Conv2d(width, class_count, 1)

    def forward(self, images):
        fine = self.encoder[0](images)
        middle = self.encoder[1](F.max_pool2d(fine, 2))
        coarse = self.encoder[2](F.max_pool2d(middle, 2))
        x = self.decoder[0](torch.cat([middle, self.upsample(coarse)], 1))
        x = self.decoder[1](torch.cat([fine, F.interpolate(x, scale_factor=2, mode="bilinear")], 1))
        return self.head(x)


class GinClassifier(nn.Module):
    """A graph isomorphism network with three layers and sum pooling. It needs torch_geometric."""

    def __init__(self, feature_count, class_count, width=48):
        from benchmarks.shared import geometric

        super().__init__()
        self.layers = geometric.nn.GIN(feature_count, width, 3, norm="batch_norm")
        self.pool = geometric.nn.SumAggregation()
        self.head = nn.Linear(width, class_count)

    def forward(self, graphs):
        node_features = self.layers(graphs.x, graphs.edge_index)
        return self.head(self.pool(node_features, graphs.batch) / 30)  # about the nodes in a graph
