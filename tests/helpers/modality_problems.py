"""A multiclass problem for each input modality. `ALL_PROBLEMS` also has the problems of the other tasks."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.task_problems import (
    PROBLEMS,
    Problem,
    TokenTagger,
    build_tanh_mlp,
    make_table_inputs,
    make_token_ids,
)


def build_photo_cnn():
    """Return a CNN with strided convolution, max pooling and global average pooling."""
    stem = nn.Conv2d(3, 6, 5, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, nn.Conv2d(6, 11, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(11, 3))


def make_photo_inputs(count):
    """Return images of shape (count, 3, 75, 101), a size that MPS's adaptive pooling cannot divide.

    They have pixel noise, because devices break ties in max pooling differently.
    """
    blocks = F.interpolate(0.4 * torch.rand(count, 3, 5, 7), (75, 101))
    return 0.5 * torch.rand(count, 3, 1, 1) + blocks + 0.1 * torch.rand_like(blocks)


class TextClassifier(nn.Module):
    """Classifies a text by the tagger's logits for its first token."""

    def __init__(self):
        super().__init__()
        self.tagger = TokenTagger()

    def forward(self, ids):
        return self.tagger(ids)[:, 0]


class LstmClassifier(nn.Module):
    """Classifies a sequence by the last output of a two-layer LSTM with dropout."""

    def __init__(self, input_size=8):
        super().__init__()
        self.rnn = nn.LSTM(input_size, 8, 2, batch_first=True, dropout=0.3)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        outputs, _ = self.rnn(x.flatten(1, -2))
        return self.head(outputs[:, -1])


TABLE_PROBLEM = Problem(
    "multiclass", lambda: build_tanh_mlp(3), make_table_inputs, lambda x: x[:, :3].argmax(1), F.cross_entropy
)
ALL_PROBLEMS = {
    **PROBLEMS,
    "table": TABLE_PROBLEM,
    "photos": replace(
        TABLE_PROBLEM,
        build=build_photo_cnn,
        inputs=make_photo_inputs,
        labels=lambda x: x.mean((2, 3)).argmax(1),
    ),
    "texts": replace(
        TABLE_PROBLEM, build=TextClassifier, inputs=make_token_ids, labels=lambda x: x[:, 0] % 3
    ),
    "signals": replace(
        TABLE_PROBLEM,
        build=lambda: LstmClassifier(3),
        inputs=lambda count: torch.randn(count, 1, 3) + 0.1 * torch.randn(count, 5, 3),
        labels=lambda x: x[:, -1].argmax(1),
    ),
}
