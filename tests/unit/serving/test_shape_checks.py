"""The checks of a batch's shapes against those of the reference inputs."""

import pytest
import torch
from transformers import BatchEncoding

from lightning_noisegrad import SetupError
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.serving.input_checks import describe_expected_inputs
from lightning_noisegrad.serving.shape_checks import check_batch_dimension, describe_size_mismatch

IMAGES = torch.zeros(4, 3, 8, 8)
TOKENS = torch.ones(4, 6, dtype=torch.int64)
LENGTHS = torch.full((4,), 6)


def describe_batch(batch):
    return describe_expected_inputs(Sample.from_batches([Inputs.from_value(batch)]))


@pytest.mark.parametrize(
    ("reference", "inputs", "message"),
    [
        (IMAGES, IMAGES[0], r"tensor has shape \[3, 8, 8\].*\[batch_size, 3, 8, 8\]"),
        (IMAGES, IMAGES[0].numpy(), r"tensor has shape \[3, 8, 8\]"),
        (IMAGES, {"images": IMAGES[0]}, "'images'"),
        ((IMAGES, TOKENS), (IMAGES[:1], TOKENS[0]), r"'1' has shape \[6\]"),
        ((TOKENS, LENGTHS), (TOKENS[0], LENGTHS[0]), r"'0' has shape \[6\]"),
        ({"input_ids": TOKENS}, BatchEncoding({"input_ids": TOKENS[0]}), "'input_ids'"),
        ({"input_ids": TOKENS}, TOKENS[0], r"\[batch_size, 6\]"),
    ],
)
def test_unbatched_input_is_rejected(reference, inputs, message):
    with pytest.raises(SetupError, match=f"{message}.*add the batch dimension"):
        check_batch_dimension(describe_batch(reference), inputs)


@pytest.mark.parametrize(
    ("reference", "inputs"),
    [
        (IMAGES, IMAGES[:1]),
        ({"lengths": LENGTHS, "tokens": TOKENS}, (TOKENS, LENGTHS)),
        ({"tokens": TOKENS}, {"tokens": TOKENS, "lengths": LENGTHS}),
        ((TOKENS, IMAGES[:, 0]), TOKENS),
    ],
)
def test_batch_in_another_calling_convention_is_accepted(reference, inputs):
    check_batch_dimension(describe_batch(reference), inputs)
    assert describe_size_mismatch(describe_batch(reference), inputs) == ""


def test_nothing_is_checked_without_a_description():
    check_batch_dimension(None, IMAGES[0])
    assert describe_size_mismatch(None, IMAGES) == ""


def test_size_mismatch_names_both_image_shapes():
    message = describe_size_mismatch(describe_batch((TOKENS, IMAGES)), (TOKENS, IMAGES[..., :5]))
    assert "[3, 8, 8], and these have [3, 8, 5]" in message
