"""Process-wide PyTorch settings that are overridden during a pass."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.utils import checkpoint

from lightning_noisegrad import UnusualInputDetector, log_fisher_form, noisegrad
from tests.helpers.model_zoo import MODEL_ZOO


def get_global_state():
    """Return the process-wide state that a pass on the CPU overrides."""
    return {
        "compiler_stance": eval_frame._stance.stance,
        "reentrant_checkpoint": checkpoint.CheckpointFunction.apply,
        "non_reentrant_checkpoint": checkpoint._checkpoint_without_reentrant_generator,
    }


def test_pass_overrides_and_restores_global_state():
    def forward(model, x):
        states.append(get_global_state())
        return model(x)

    states = []
    original_state = get_global_state()
    log_fisher_form(*MODEL_ZOO["mlp"](), forward=forward)
    assert {key for key, value in states[-1].items() if value != original_state[key]} == set(original_state)
    assert get_global_state() == original_state


def test_concurrent_passes_match_serial_results_and_restore_global_state():
    original_state = get_global_state()
    model, x = MODEL_ZOO["vit_with_class_token"]()
    fit_inputs = torch.randn(200, *x.shape[1:])
    labels = model.eval()(fit_inputs).argmax(1)
    detector = UnusualInputDetector.fit(model, [(fit_inputs, labels)], score="profile")
    jobs = [
        partial(detector.raw_scores, x),
        partial(log_fisher_form, model, x),
        partial(noisegrad, model, x, sigma=0.5, draws=4),
        torch.no_grad()(lambda: model(x)),
    ]
    expected = [job() for job in jobs]
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            actual = list(pool.map(lambda job: job(), jobs * 15))
    finally:
        sys.setswitchinterval(switch_interval)
    torch.testing.assert_close(actual, expected * 15, atol=0, rtol=0)
    assert all(type(weight) is nn.Parameter for weight in model.parameters())
    assert get_global_state() == original_state


def test_missing_private_checkpoint_function_does_not_change_scores(monkeypatch):
    model, x = MODEL_ZOO["resnet_in_place"]()
    expected = log_fisher_form(model, x)
    monkeypatch.delattr("torch.utils.checkpoint._checkpoint_without_reentrant_generator")
    assert torch.equal(log_fisher_form(model, x), expected)
