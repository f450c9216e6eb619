"""The rows of a `CaptionTable`, and the captions that they come from."""

import math

import pytest
import torch

from lightning_noisegrad.tasks.caption_table import CaptionTable
from lightning_noisegrad.tasks.classification import Multiclass
from lightning_noisegrad.tasks.multilabel import Multilabel
from lightning_noisegrad.tasks.regression import Regression
from lightning_noisegrad.tasks.segmentation import Segmentation
from lightning_noisegrad.tasks.task import Caption, Task


def list_cells(task, outputs, labels, class_names=None):
    table = CaptionTable(task, class_names)
    table.add_batch(task.to_logits(outputs, len(outputs), None), labels)
    return list(zip(*(table.columns[name] for name in ("label", "prediction", "confidence")), strict=True))


@pytest.mark.parametrize("class_names", [None, ["7", "cat"]])
def test_multiclass_rows_have_the_argmax_and_its_probability(class_names):
    logits = torch.tensor([[0.2, 0.8], [0.6, 0.4], [math.nan, 1]]).log()
    first, second = class_names or (0, 1)
    assert list_cells(Multiclass(2), logits, torch.tensor([0, -1, 1]), class_names) == [
        (first, second, pytest.approx(0.8)),
        (None, first, pytest.approx(0.6)),
        (None, None, None),
    ]


def test_caption_is_wrong_only_if_a_known_label_differs():
    captions = Multiclass(2).build_captions(torch.zeros(3, 2), torch.tensor([0, 1, -1]), "ab")
    assert [captions[index] for index in range(3)] == [
        Caption("a", "a", 0.5),
        Caption("b", "a", 0.5, is_wrong=True),
        Caption(None, "a", 0.5),
    ]


def test_multilabel_rows_list_the_present_tags():
    outputs = torch.tensor([[1.0, -1, 2], [-1, -1, -1]])
    labels = torch.tensor([[1, -1, 0], [0, 1, 1]])
    assert list_cells(Multilabel(3), outputs, labels, "abc") == [("a", "a, c", None), ("b, c", "none", None)]


def test_regression_rows_have_the_first_output():
    outputs = torch.tensor([[1.23456, 9], [-2, 9]])
    assert list_cells(Regression(2), outputs, 2 * outputs) == [(2.469, 1.235, None), (-4, -2, None)]
    dense_cells = list_cells(Regression(1, channel_dim=0), outputs, None)
    assert dense_cells == [(None, "5.117 on average", None), (None, "3.5 on average", None)]


def test_segmentation_rows_name_the_largest_foreground_class():
    outputs = torch.eye(3)[torch.tensor([[0, 0, 2], [1, 1, 2]])].mT
    assert list_cells(Segmentation(3, axes=1), outputs, None) == [(None, 2, None), (None, 1, None)]


def test_features_have_empty_rows_with_consecutive_indices():
    table = CaptionTable(Task(0), None)
    assert [table.add_batch(torch.ones(2, 3), None).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    assert table.columns == {"label": [None] * 4, "prediction": [None] * 4, "confidence": [None] * 4}
