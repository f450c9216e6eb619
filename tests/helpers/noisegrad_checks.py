"""Compare `noisegrad` with a loop over the same weight draws."""

import torch
from torch.utils._pytree import tree_leaves

from lightning_noisegrad import noisegrad
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.model.weight_noise import WeightNoise
from lightning_noisegrad.tasks.task_runner import TaskRunner
from tests.helpers.assertions import assert_maps_close
from tests.helpers.model_zoo import MODEL_ZOO
from tests.helpers.reference_math import compute_reference_logits, compute_reference_saliency

# For each zoo model that takes token ids, the submodule that embeds them.
TOKEN_EMBEDDING_PATHS = {
    "transformer_with_padding": "words",
    "lstm": "words",
    "packed_lstm": "words",
    "tied_reused_and_unused": "words",
    "hugging_face_distilbert": "distilbert.embeddings.word_embeddings",
    "peft_lora_bert": "base_model.model.bert.embeddings.word_embeddings",
}
EMBEDDING_BAG_MODELS = ("embedding_bags", "sparse_bag_with_offsets")
FLOAT_INPUT_MODELS = [
    name
    for name in MODEL_ZOO
    if name not in (*TOKEN_EMBEDDING_PATHS, *EMBEDDING_BAG_MODELS, "hugging_face_t5")
]


def draw_noisy_weights(model, inputs, sigma, draw_count, **options):
    """Return the weights, by name, of each draw that `noisegrad` makes with seed 0."""
    draws = []
    with TaskRunner.open(model, Inputs.from_value(inputs)) as runner:
        noise = WeightNoise(runner, 0, **options)
        for index in range(draw_count):
            weights = noise.draw_weights(sigma, range(index, index + 1))
            draws.append({name: weight.clone() for name, weight in weights.items()})
    return draws


def assert_noisegrad_matches_reference(model, inputs):
    """Assert that the maps of the floating-point inputs equal the reference. Overwrites `model`'s weights."""
    maps = noisegrad(model, inputs, sigma=0.2, draws=3)
    draws = draw_noisy_weights(model, inputs, 0.2, 3)
    target = compute_reference_logits(model.eval(), inputs).argmax(1)
    float_maps = [
        attribution.flatten(1)
        for attribution, x in zip(tree_leaves(maps), tree_leaves(inputs), strict=True)
        if x.is_floating_point()
    ]
    assert_maps_close(torch.cat(float_maps, 1), compute_reference_saliency(model, inputs, target, draws))
