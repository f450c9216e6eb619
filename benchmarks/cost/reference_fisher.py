"""A reference implementation of the log Fisher form, which shares no code with the package."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map


def compute_reference_log_fisher_form(model, sample):
    """Return the log Fisher form of `sample`, a tensor or a dict with batch size 1, by forward-mode autodiff.

    It runs in the dtype of `model` and `sample`, which should be float64.
    """
    # PyTorch's backward pass of BatchNorm is wrong for a batch of one with a transposed gradient.
    batch = tree_map(lambda tensor: torch.cat([tensor, tensor]), sample)
    args, kwargs = ((), batch) if isinstance(batch, dict) else ((batch,), {})

    def compute_log_probabilities(weights):
        model.train().eval()  # clears what LeViT caches from its weights
        output = torch.func.functional_call(model, weights, args, kwargs)
        return getattr(output, "logits", output)[0].log_softmax(0)

    weights = dict(model.named_parameters())
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
        log_probabilities = compute_log_probabilities({})
        negative_entropy = (log_probabilities.exp() * log_probabilities).sum()
        gradients = torch.autograd.grad(negative_entropy, list(weights.values()), materialize_grads=True)
        tangents = dict(zip(weights, gradients, strict=True))
        with torch.no_grad():
            _, jvp = torch.func.jvp(compute_log_probabilities, (weights,), (tangents,))
    return float((log_probabilities.detach().exp() * jvp**2).sum().log())
