"""Selection of the output that a validation step predicts with, among auxiliary heads and branches."""

from collections.abc import Collection

from lightning_noisegrad.adapter.output_usage import Origin
from lightning_noisegrad.adapter.step_tracer import CallOutput, StepTracer
from lightning_noisegrad.errors import require

_REMEDY = "Pass `forward=`, which maps `(module, inputs)` to the logits that the step predicts with."


def compute_output_priority(step: StepTracer, output: CallOutput) -> tuple[bool, bool, bool, float]:
    """Return a sort key that is highest for the output that is most likely the prediction.

    In order of priority: the step takes its `argmax`; it enters a classification loss; it enters any loss;
    and the coefficient of that loss.
    """
    losses = step.find_losses(*output)
    has_classification_loss = any(loss.family != "regression" for loss in losses)
    has_argmax = {_get_origin(output)} in step.output_usage.argmax_origins
    coefficient = max((step.output_usage.get_loss_coefficient(loss) for loss in losses), default=0.0)
    return has_argmax, has_classification_loss, bool(losses), coefficient


def list_outputs(step: StepTracer) -> list[CallOutput]:
    """Return each output of each call that may be the model's."""
    return [(call, key) for call in step.candidate_calls for key in call.outputs]


def has_higher_priority_head(step: StepTracer, output: CallOutput) -> bool:
    """Return whether another head has a higher `compute_output_priority` than `output`."""
    priority = compute_output_priority(step, output)
    return any(compute_output_priority(step, head) > priority for head in _find_other_heads(step, output))


def check_is_whole_prediction(step: StepTracer, output: CallOutput) -> None:
    """Raise a `SetupError` if `output` is a summand of the prediction, or one of several equal heads."""
    origin = _get_origin(output)
    consumers = [origins for origins in step.output_usage.argmax_origins if origin in origins]
    if {origin} not in consumers:
        consumers += [origins for origins in step.output_usage.loss_origins if origin in origins]
        combined = max(consumers, key=len, default={origin})
        require(len(combined) == 1, f"The step combines the outputs {_format_origins(combined)}. {_REMEDY}")
    priority = compute_output_priority(step, output)
    is_default_output = origin == ("", "")
    for head in _find_other_heads(step, output):
        head_priority = compute_output_priority(step, head)
        is_tied = head_priority == priority and not is_default_output
        head_names = _format_origins({origin, _get_origin(head)})
        require(
            head_priority <= priority and not is_tied,
            f"The step may predict with any of {head_names}. {_REMEDY}",
        )


def _find_other_heads(step: StepTracer, output: CallOutput) -> list[CallOutput]:
    """Return the other outputs that enter a loss, or that have the same call and shape as `output`."""
    call, key = output
    return [
        (other_call, other_key)
        for other_call, other_key in list_outputs(step)
        if (other_call.name, other_key) != (call.name, key)
        and (
            step.find_losses(other_call, other_key)
            or (other_call is call and call.outputs[other_key].shape == call.outputs[key].shape)
        )
    ]


def _get_origin(output: CallOutput) -> Origin:
    call, key = output
    return call.name, key


def _format_origins(origins: Collection[Origin]) -> str:
    """Return text such as "forward(...)['aux'] and head(...)"."""
    expressions = []
    for module_name, key in sorted(origins):
        subscript = f"[{key!r}]" if key else ""
        expressions.append(f"{module_name or 'forward'}(...){subscript}")
    return " and ".join(expressions)
