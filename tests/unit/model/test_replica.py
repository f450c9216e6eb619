"""Passes run on a replica and never modify the user's model, whatever its `forward` does."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_noisegrad import FisherAUCMonitor, NoiseGradMonitor, log_fisher_form, noisegrad
from tests.helpers.assertions import assert_scores_close
from tests.helpers.custom_modules import build_custom_module
from tests.helpers.global_references import GLOBAL_REFERENCES, wrap_with_global_reference
from tests.helpers.models import ClassifierModule, FunctionModel, build_small_mlp
from tests.helpers.reference_math import compute_reference_fisher_form
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import build_trainer, compute_expected_auc, get_logged_metric, run_fit


def test_original_model_is_unchanged_during_a_pass():
    def forward(replica, x):
        original = GLOBAL_REFERENCES["model"]
        GLOBAL_REFERENCES["states"].append(
            (original.training, original[0].weight is GLOBAL_REFERENCES["weight"])
        )
        return replica(x)

    model = build_small_mlp()
    GLOBAL_REFERENCES.update(model=model, weight=model[0].weight, states=[])
    noisegrad(model, make_ood_inputs(), sigma=0.3, forward=forward)
    assert set(GLOBAL_REFERENCES["states"]) == {(True, True)}


def wrap_with_bound_method(net):
    return FunctionModel(lambda model, x: model.run(x), net=net, run=net.forward)


def wrap_with_closure(net):
    return FunctionModel(lambda _, x: net(x), net=net)


def wrap_with_output_hook(net):
    def forward(model, x):
        model.net(x)
        return model.store.outputs["logits"]

    store = SimpleNamespace(outputs={})
    net[-1].register_forward_hook(lambda layer, args, output: store.outputs.update(logits=output))
    return FunctionModel(forward, net=net, store=store)


def apply_functional_head(model, x):
    return F.linear(model.net[:-1](x), *model.head_weights)


def wrap_with_weight_list(net):
    return FunctionModel(apply_functional_head, net=net, head_weights=[net[-1].weight, net[-1].bias])


def wrap_with_weight_tuple(net):
    return FunctionModel(apply_functional_head, net=net, head_weights=(net[-1].weight, net[-1].bias))


@pytest.mark.parametrize(
    "wrap_network",
    [
        wrap_with_bound_method,
        wrap_with_closure,
        wrap_with_output_hook,
        wrap_with_weight_list,
        wrap_with_weight_tuple,
        wrap_with_global_reference,
    ],
)
def test_indirect_weight_references_resolve_to_replica(wrap_network):
    net = build_small_mlp()
    x = make_ood_inputs(5)
    plain_model = copy.deepcopy(net)
    original_state = copy.deepcopy(net.state_dict())
    model = wrap_network(net)
    torch.testing.assert_close(noisegrad(model, x, sigma=0.3), noisegrad(plain_model, x, sigma=0.3))
    assert_scores_close(log_fisher_form(model, x), compute_reference_fisher_form(plain_model, x))
    torch.testing.assert_close(net.state_dict(), original_state, atol=0, rtol=0)
    assert net[1].training
    assert all(type(weight) is nn.Parameter for weight in net.parameters())


def run_with_dict_cache(model, x):
    if "normalized" not in model.cache:
        model.cache["normalized"] = F.normalize(model.prototypes)
    return (model.scale * x) @ model.cache["normalized"].T


def run_with_attribute_cache(model, x):
    if model.normalized is None:
        with torch.no_grad():
            model.normalized = F.normalize(model.prototypes)
    return (model.scale * x) @ model.normalized.T


def run_without_cache(model, x):
    return (model.scale * x) @ F.normalize(model.prototypes).T


@pytest.mark.parametrize("is_cache_filled", [False, True])
@pytest.mark.parametrize("forward", [run_with_dict_cache, run_with_attribute_cache])
def test_weight_derived_cache_is_recomputed(forward, is_cache_filled):
    torch.manual_seed(0)
    attributes = {"prototypes": nn.Parameter(torch.randn(3, 6)), "scale": torch.rand(6)}
    model = FunctionModel(forward, **attributes, cache={}, normalized=None)
    plain_model = FunctionModel(run_without_cache, **copy.deepcopy(attributes))
    x = make_ood_inputs(5)
    if is_cache_filled:
        with torch.inference_mode():
            model(x)
    torch.testing.assert_close(noisegrad(model, x, sigma=0.3), noisegrad(plain_model, x, sigma=0.3))
    assert_scores_close(log_fisher_form(model, x), compute_reference_fisher_form(plain_model, x))
    assert (bool(model.cache) or model.normalized is not None) == is_cache_filled


def test_forward_side_effects_do_not_reach_original_model():
    class CountingModule(ClassifierModule):
        def __init__(self):
            super().__init__()
            self.batch_sizes = []
            self.sample_count = torch.zeros(())

        def forward(self, x):
            self.batch_sizes.append(len(x))
            self.sample_count += len(x)
            self.log("batch_size", float(len(x)), batch_size=1)
            return self.net(x)

    plain_module = CountingModule()
    monitored_module = CountingModule()
    plain_trainer = run_fit(module=plain_module)
    monitored_trainer = run_fit(NoiseGradMonitor(make_ood_inputs()), module=monitored_module)
    assert monitored_module.batch_sizes == plain_module.batch_sizes
    assert monitored_module.sample_count == plain_module.sample_count
    assert get_logged_metric(monitored_trainer, "batch_size") == get_logged_metric(
        plain_trainer, "batch_size"
    )


def test_tensor_cached_in_inference_mode_is_usable():
    def forward(module, x):
        module.logit_scale = getattr(module, "logit_scale", torch.linspace(0.5, 1, 3))
        return module.net(x) * module.logit_scale

    module = build_custom_module(ClassifierModule.compute_loss, forward)
    (metrics,) = build_trainer(FisherAUCMonitor(make_ood_inputs())).validate(
        module, build_loader(), verbose=False
    )
    expected = compute_expected_auc(module.net, forward=lambda net, x: net(x) * torch.linspace(0.5, 1, 3))
    assert metrics["fisher/auc"] == pytest.approx(expected)
