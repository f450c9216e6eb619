"""Slow, direct implementations of the mathematics. They share no code with the package."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

_MAX_DENSE_PARAMETER_COUNT = 2000  # below this, the Fisher matrix is built explicitly


def compute_reference_logits(model, inputs):
    """Return logits of shape (batch, classes). A single logit z becomes the pair (0, z)."""
    if isinstance(inputs, dict):
        output = model(**inputs)
    elif isinstance(inputs, tuple):
        output = model(*inputs)
    else:
        output = model(inputs)
    logits = getattr(output, "logits", output).reshape(_get_batch_size(inputs), -1)
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def compute_reference_entropy(logits):
    """Return the softmax entropy of each row of `logits`, in float64."""
    return torch.distributions.Categorical(logits=logits.detach().double()).entropy()


def split_samples(inputs):
    """Split a tensor, or a tuple or dict of tensors, into batches of size 1."""
    return [tree_map(lambda x, i=i: x[i : i + 1], inputs) for i in range(_get_batch_size(inputs))]


def compute_reference_fisher_form(model, inputs, parameter_names=None):
    """Return log(vᵀ𝔽v) for each sample, where 𝔽 = Σ_y ∇p_y ∇log p_yᵀ and v is the negative entropy gradient.

    Gradients are taken for `parameter_names`, or for all parameters. Converts `model` to float64 in place.
    """
    model.double().eval().requires_grad_()
    parameters = [
        parameter
        for name, parameter in model.named_parameters()
        if parameter_names is None or name in parameter_names
    ]

    def compute_flat_gradient(scalar):
        gradients = torch.autograd.grad(scalar, parameters, retain_graph=True, materialize_grads=True)
        return torch.cat([gradient.to_dense().flatten() for gradient in gradients])

    forms = []
    for sample in split_samples(_to_float64(inputs)):
        log_p = compute_reference_logits(model, sample)[0].log_softmax(0)
        entropy = -(log_p.exp() * log_p).sum()
        v = -compute_flat_gradient(entropy)
        p_jacobian = torch.stack([compute_flat_gradient(value) for value in log_p.exp()])
        log_p_jacobian = torch.stack([compute_flat_gradient(value) for value in log_p])
        if len(v) < _MAX_DENSE_PARAMETER_COUNT:
            forms.append(v @ (p_jacobian.T @ log_p_jacobian) @ v)
        else:
            forms.append((p_jacobian @ v) @ (log_p_jacobian @ v))
    return torch.stack(forms).log()


def compute_reference_saliency(model, inputs, target, weight_draws):
    """Return the absolute gradient of the `target` logit, averaged over `weight_draws`.

    The gradients of all floating-point inputs are concatenated to (batch, features). Overwrites `model`'s
    weights.
    """
    total = 0
    for weights in weight_draws:
        with torch.no_grad():
            for name, parameter in model.eval().named_parameters():
                parameter.copy_(weights[name])
        tracked_inputs = tree_map(lambda x: x.clone().requires_grad_(x.is_floating_point()), inputs)
        logits = compute_reference_logits(model, tracked_inputs)
        if not logits[:, 0].any():  # a single logit z: class 0 is explained by -z
            logits = torch.stack([-logits[:, 1], logits[:, 1]], 1)
        float_inputs = [x for x in tree_leaves(tracked_inputs) if x.requires_grad]
        gradients = torch.autograd.grad(logits[range(len(logits)), target].sum(), float_inputs)
        total = total + torch.cat([gradient.abs().flatten(1) for gradient in gradients], 1)
    return total / len(weight_draws)


def split_decisions(logits, task, sample):
    """Return one sample's logits with shape (decisions, classes), and the weight of each decision.

    A decision is one softmax: of a token, a pixel or a label. Zeros in `sample` mark padding tokens.
    """
    if task == "tokens":
        logits = logits[sample != 0]
    elif task == "multilabel" or len(logits) == 1:
        logit_pairs = torch.stack([0 * logits.flatten(), logits.flatten()], 1)
        return logit_pairs, len(logits) / len(logit_pairs)
    else:
        logits = logits.flatten(1).T
    return logits, 1 / len(logits)


def compute_reference_task_fisher_form(model, x, task):
    """Return the log Fisher form of each sample of `x`, for a `task` with several decisions per sample.

    The entropy gradient comes from reverse mode and its JVP from forward mode. Converts `model` to float64
    in place.
    """
    parameters = dict(model.double().eval().named_parameters())
    forms = []
    for sample in _to_float64(x):

        def compute_log_p(parameters, sample=sample):
            output = torch.func.functional_call(model, parameters, sample[None])[0]
            logits, decision_weight = split_decisions(output, task, sample)
            return logits.log_softmax(1), torch.tensor(decision_weight, dtype=torch.float64)

        log_p, decision_weight = compute_log_p(parameters)
        negative_entropy = decision_weight * (log_p.exp() * log_p).sum()
        gradients = torch.autograd.grad(negative_entropy, list(parameters.values()))
        tangents = dict(zip(parameters, gradients, strict=True))
        _, (log_p_jvp, _) = torch.func.jvp(compute_log_p, (parameters,), (tangents,))
        forms.append(decision_weight * (log_p.exp() * log_p_jvp.square()).sum().detach())
    return torch.stack(forms).log()


def _get_batch_size(inputs):
    return len(tree_leaves(inputs)[0])


def _to_float64(inputs):
    return tree_map(lambda x: x.double() if x.is_floating_point() else x, inputs)
