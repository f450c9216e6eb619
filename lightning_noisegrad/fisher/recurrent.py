"""The rule for recurrent layers, which records each weight once for all time steps.

Sequences are (time, batch, features) unless stated otherwise.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisegrad.fisher.jacobians import IDENTITY_JACOBIAN, build_linear_jacobian, call_linearized
from lightning_noisegrad.fisher.recorder import BatchLayout, Recorder, UnsupportedStrategyError
from lightning_noisegrad.fisher.weight_terms import DenseTerm, ElementwiseTerm, WeightTerm

Tensors = tuple[Tensor, ...]
# Maps one time step of each recorded sequence, the state and the transposed hidden weight to the next state.
Cell = Callable[[Tensors, Tensors, Tensor], Tensors]


def apply_gru_cell(step: Tensors, state: Tensors, transposed_weight: Tensor) -> Tensors:
    """Return the next `(hidden,)`. `step` holds the input projection and the hidden bias."""
    input_projection, hidden_bias = step
    (hidden,) = state
    input_reset, input_update, input_new = input_projection.chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = torch.addmm(hidden_bias, hidden, transposed_weight).chunk(3, 1)
    candidate = torch.addcmul(input_new, (input_reset + hidden_reset).sigmoid(), hidden_new).tanh()
    return (torch.lerp(candidate, hidden, (input_update + hidden_update).sigmoid()),)


def apply_rnn_cell(
    activation: Callable[[Tensor], Tensor], step: Tensors, state: Tensors, transposed_weight: Tensor
) -> Tensors:
    """Return the next `(hidden,)`. `step` holds the input projection, including both biases."""
    return (activation(torch.addmm(step[0], state[0], transposed_weight)),)


def apply_lstm_cell(step: Tensors, state: Tensors, transposed_weight: Tensor) -> Tensors:
    """Return the next `(hidden, cell_state)`. `step` holds the input projection, including both biases."""
    hidden, cell_state = state
    gates = torch.addmm(step[0], hidden, transposed_weight)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell_state = torch.addcmul(forget_gate.sigmoid() * cell_state, input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * cell_state.tanh(), cell_state


def record_recurrent(
    cell: Cell, recorder: Recorder, x: Tensor, initial_state: Any, weights: Any, *options: Any
) -> Tensors | None:
    """Record `torch.lstm`, `torch.gru` or `torch.rnn_*`, and return the output and the final states.

    Return None for packed sequences and LSTM projections, which are left to autograd.
    """
    is_packed_overload = not isinstance(options[0], bool)
    if is_packed_overload:
        return None
    has_biases, layer_count, _dropout, _is_training, is_bidirectional, is_batch_first = options
    direction_count = 2 if is_bidirectional else 1
    weights_per_direction = 4 if has_biases else 2
    if recorder.to_autocast_dtype(weights[0]) is not weights[0]:
        raise UnsupportedStrategyError("recurrent layers are unrolled in full precision only")
    if is_batch_first:
        x = x.transpose(0, 1)
    initial_state = (initial_state,) if isinstance(initial_state, Tensor) else tuple(initial_state)
    has_projections = len(weights) != layer_count * direction_count * weights_per_direction
    if recorder.infer_batch_layout(x, [1]) is None or has_projections or not recorder.can_detach(*weights):
        return None

    final_states = []
    for layer_index in range(layer_count):
        outputs = []
        for direction in range(direction_count):
            is_reversed = direction == 1
            index = layer_index * direction_count + direction
            output, final_state = _record_direction(
                cell,
                recorder,
                x.flip(0) if is_reversed else x,
                tuple(component[index] for component in initial_state),
                weights[index * weights_per_direction : (index + 1) * weights_per_direction],
            )
            outputs.append(output.flip(0) if is_reversed else output)
            final_states.append(final_state)
        x = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
    if is_batch_first:
        x = x.transpose(0, 1)
    return x, *(torch.stack(component) for component in zip(*final_states, strict=True))


def _record_direction(
    cell: Cell, recorder: Recorder, x: Tensor, state: Tensors, weights: list
) -> tuple[Tensor, Tensors]:
    """Record one direction of one layer, and return its outputs and final state."""
    input_weight, hidden_weight, *biases = weights
    layout = BatchLayout(recorder.batch_size, dim=0)
    x = x.transpose(0, 1)  # records are batch-first, so that each sample is contiguous for its Gram matrix
    saved_input = recorder.save_tensor(x)
    layer_input = layout.split_batch(saved_input)
    input_matrix = input_weight.detach()
    # The hidden weight's term needs the hidden states, so it gets a buffer that is filled after unrolling.
    previous_hidden = x.new_empty(*x.shape[:2], hidden_weight.shape[1])

    input_terms: list[WeightTerm] = [DenseTerm(input_weight, layer_input)]
    hidden_terms: list[WeightTerm] = [DenseTerm(hidden_weight, layout.split_batch(previous_hidden))]
    if biases:
        input_terms.append(ElementwiseTerm(biases[0], biases[0].shape))
        hidden_terms.append(ElementwiseTerm(biases[1], biases[1].shape))
        input_bias = biases[0].detach()
        hidden_bias = biases[1].detach()
    else:
        input_bias = input_matrix.new_zeros(len(input_matrix))
        hidden_bias = input_bias

    hidden_sequences = []
    if cell is apply_gru_cell:
        # The reset gate scales the hidden projection, so its gradient differs from the input projection's.
        expanded_bias = hidden_bias.expand(*x.shape[:2], -1)
        hidden_sequences.append(
            recorder.record_layer(None, expanded_bias, IDENTITY_JACOBIAN, layout, hidden_terms)
        )
    else:
        input_bias = input_bias + hidden_bias
        input_terms += hidden_terms
    projection = F.linear(saved_input.contiguous(), input_matrix, input_bias)
    jacobian = build_linear_jacobian(input_matrix)
    projection = recorder.record_layer(x, projection, jacobian, layout, input_terms, layer_input)

    previous_hidden[:, 0] = state[0].detach()
    sequences = tuple(sequence.transpose(0, 1) for sequence in (projection, *hidden_sequences))
    outputs, state = _unroll_cell(cell, sequences, state, hidden_weight.detach())
    previous_hidden[:, 1:] = outputs.detach()[:-1].transpose(0, 1)
    return outputs, state


def _unroll_cell(cell: Cell, sequences: Tensors, state: Tensors, weight: Tensor) -> tuple[Tensor, Tensors]:
    """Return every time step's output and the final state. The fused kernels have no second derivative."""
    transposed_weight = weight.T.contiguous()
    outputs = []
    for step in zip(*sequences, strict=True):
        state = cell(step, state, transposed_weight)
        outputs.append(state[0])
    # The double backward of `torch.stack` would allocate a whole sequence for each time step.
    return call_linearized(_stack_steps, _stack_steps, torch.unbind, *outputs), state


def _stack_steps(*steps: Tensor) -> Tensor:
    return torch.stack(steps)
