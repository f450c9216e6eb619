"""Finding how many tokens a model takes."""

from bisect import bisect_left

import torch
from torch import nn

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.errors import log_fallback
from lightning_noisegrad.model.replica import Forward
from lightning_noisegrad.model.runner import ModelRunner, WeightSource


def get_configured_token_limit(model: nn.Module) -> int | None:
    """Return the number of positions in the first Hugging Face `config`, or None if there is none."""
    for module in model.modules():
        position_count = getattr(getattr(module, "config", None), "max_position_embeddings", None)
        if isinstance(position_count, int) and position_count > 0:
            return position_count - _count_reserved_positions(module)
    return None


def find_supported_length(model: nn.Module, forward: Forward | None, example: Inputs, length: int) -> int:
    """Return the greatest token count up to `length` for which `model` runs, given that `example` does.

    It runs on the CPU, since an index beyond a table of positions would end a CUDA context.
    """
    if get_configured_token_limit(model):  # `TextFormat.token_limit` has it
        return length
    row = example[:1].map_tensors(torch.Tensor.cpu)
    example_length = row.main_tensor.shape[1]
    with ModelRunner.open(WeightSource(model, device=torch.device("cpu")), row, forward) as runner:

        def exceeds_token_limit(candidate: int) -> bool:
            positions = torch.arange(candidate) % example_length
            inputs = row.map_tensors(lambda x: x[:, positions] if x.shape[1:2] == (example_length,) else x)
            try:
                runner.compute_logits(inputs)
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                log_fallback(f"Texts are cut to fewer than {candidate} tokens", error)
                return True
            return False

        if not exceeds_token_limit(length):
            return length
        return example_length + bisect_left(range(example_length + 1, length), True, key=exceeds_token_limit)


def _count_reserved_positions(model: nn.Module) -> int:
    """RoBERTa and its relatives number the positions from after the padding index."""
    for name, module in model.named_modules():
        padding_index = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and padding_index is not None:
            return padding_index + 1
    return 0
