"""Additive Gaussian input noise, as in SmoothGrad and FusionGrad."""

from torch import Tensor

from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.rng import create_generator

_INPUT_NOISE_STREAM = 1  # an extra seed that separates input noise from weight noise


def add_input_noise(inputs: Inputs, sigma: float, draw: int, *seeds: int) -> Inputs:
    """Return `inputs` plus ξ ~ N(0, sigma²), determined by `seeds` and the index `draw`. Integers get none.

    Draws are antithetic: draw 2k + 1 negates the noise of draw 2k, which cancels a mean's first-order error.
    """
    pair_index, is_negated = divmod(draw, 2)
    scale = -sigma if is_negated else sigma
    generator = create_generator(inputs.main_tensor.device, *seeds, pair_index, _INPUT_NOISE_STREAM)

    def add_noise(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        noise = tensor.new_empty(tensor.shape).normal_(generator=generator)
        return tensor.add(noise, alpha=scale)

    return inputs.map_tensors(add_noise)
