"""The module that `for_serving` returns: export, compilation, threads and half precision."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from transformers import BatchEncoding

from lightning_noisegrad import NoiseGradWarning, SetupError, UnusualInputDetector
from tests.helpers.detectors import build_text_case, fit_detector
from tests.helpers.models import ClassifierModule, build_small_cnn, build_small_mlp
from tests.helpers.reference_math import split_samples
from tests.helpers.synthetic_data import IMAGE_SHAPE, make_blobs, make_ood_inputs


def build_case(name):
    """Return a seeded model in eval mode, inputs to fit a detector on, and new inputs."""
    if name == "text":
        return build_text_case()
    torch.manual_seed(0)
    models = {
        "images": build_small_cnn(),
        "one sigmoid": nn.Sequential(build_small_cnn(), nn.Linear(3, 1), nn.Sigmoid()),
    }
    new_inputs = torch.cat([make_blobs(4, 2, IMAGE_SHAPE)[0], make_ood_inputs(3, IMAGE_SHAPE)])
    return models[name].eval(), make_blobs(200, 1, IMAGE_SHAPE)[0], new_inputs


@pytest.mark.parametrize("name", ["images", "one sigmoid", "text"])
def test_exported_and_onnx_outputs_match_detector(name):
    model, fit_inputs, new_inputs = build_case(name)
    fit_detector(model, fit_inputs).save("detector.pt")
    detector = UnusualInputDetector.load("detector.pt", model)
    serving_module = detector.for_serving()
    example = tree_map(lambda x: x[:3], new_inputs)
    onnx_example = example
    if name == "text":
        logits = model(**new_inputs).logits
        onnx_example = BatchEncoding(tree_map(lambda x: x[:, :7], example))
    elif name == "one sigmoid":
        logits = model[:-1](new_inputs)
    else:
        logits = model(new_inputs)
    expected = logits.detach(), detector(new_inputs).float()

    dynamic_shapes = tree_map(lambda _: {0: torch.export.Dim("batch")}, example)
    program = torch.export.export(serving_module, (example,), dynamic_shapes=(dynamic_shapes,))
    serving_module.to_onnx("model.onnx", onnx_example)
    session = onnxruntime.InferenceSession("model.onnx")
    onnx_inputs = {
        node.name: x.numpy() for node, x in zip(session.get_inputs(), tree_leaves(new_inputs), strict=True)
    }
    onnx_outputs = tuple(map(torch.tensor, session.run(["logits", "unusualness"], onnx_inputs)))
    for actual in (serving_module(new_inputs), program.module()(new_inputs), onnx_outputs):
        torch.testing.assert_close(actual, expected, atol=0.0051, rtol=0)

    if name == "images":  # the saved program must run without this package
        torch.export.save(program, "model.pt2")
        script = "import sys, torch; sys.modules['lightning_noisegrad'] = None; "
        script += "torch.export.load('model.pt2').module()(torch.ones(5, 3, 8, 8))"
        subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["images", "text"])
def test_module_copies_weights_and_supports_compile_threads_and_float16(name):
    model, fit_inputs, new_inputs = build_case(name)
    serving_module = fit_detector(model, fit_inputs).for_serving()
    expected = serving_module(new_inputs)
    for weight in model.parameters():
        weight.data.zero_()
    compiled_module = torch.compile(serving_module.train(), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled_module(new_inputs), expected)

    with ThreadPoolExecutor(4) as pool:
        threaded_scores = [score for _, score in pool.map(serving_module, split_samples(new_inputs) * 9)]
    torch.testing.assert_close(torch.cat(threaded_scores), expected[1].repeat(9), atol=0.0051, rtol=0)

    half_inputs = tree_map(lambda x: x.half() if x.is_floating_point() else x, new_inputs)
    torch.testing.assert_close(serving_module.half()(half_inputs)[1], expected[1], atol=0.03, rtol=0)


def test_logit_scores_are_served_and_gradient_scores_are_rejected():
    model = build_small_mlp()
    x, _ = make_blobs(100)
    ood_inputs = make_ood_inputs()
    detector = fit_detector(model, x, score="entropy")
    torch.testing.assert_close(detector.for_serving()(ood_inputs)[1], detector(ood_inputs).float())
    with pytest.raises(SetupError, match="needs gradients"):
        fit_detector(model, x, score="profile").for_serving()


class SelfCastingModule(ClassifierModule):
    def forward(self, inputs):
        return self.net(inputs.to(self.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("module_class", [ClassifierModule, SelfCastingModule])
def test_float32_inputs_get_detector_scores_for_any_weight_dtype(module_class, dtype):
    torch.manual_seed(0)
    module = module_class().to(dtype).eval()
    detector = fit_detector(module, make_blobs(100)[0].to(dtype))
    inputs, _ = make_blobs(20, 2)
    logits, unusualness = detector.for_serving()(inputs)
    torch.testing.assert_close(logits.float(), deepcopy(module.net).float()(inputs))
    torch.testing.assert_close(unusualness, detector(inputs).float())
    assert {weight.dtype for weight in module.parameters()} == {dtype}


def test_model_that_casts_to_bfloat16_is_served_and_compiled_in_float32():
    class Bfloat16Linear(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.bfloat16())

    torch.manual_seed(0)
    inputs = torch.randn(60, 4)
    model = Bfloat16Linear(4, 3).bfloat16()
    detector = fit_detector(model, inputs[:50])
    logits = inputs[50:].bfloat16().float() @ model.weight.float().T + model.bias.float()
    expected = logits, detector(inputs[50:]).float()
    serving_module = detector.for_serving()
    torch.testing.assert_close(serving_module(inputs[50:]), expected)
    compiled_module = torch.compile(serving_module, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled_module(inputs[50:]), expected)


@pytest.mark.parametrize("module_class", [ClassifierModule, SelfCastingModule])
def test_float32_inputs_are_accepted_after_half(module_class):
    torch.manual_seed(0)
    module = module_class().eval()
    inputs, _ = make_blobs(100)
    logits, _ = fit_detector(module, inputs).for_serving().half()(inputs)
    torch.testing.assert_close(logits, module.half()(inputs.half()))


def test_unbatched_input_raises_after_a_valid_batch():
    model, fit_inputs, new_inputs = build_case("images")
    serving_module = fit_detector(model, fit_inputs).for_serving()
    serving_module(new_inputs)
    for _ in range(2):
        with pytest.raises(SetupError, match="add the batch dimension"):
            serving_module(new_inputs[0])


def test_unbatched_input_raises_and_other_image_size_warns_once():
    model, fit_inputs, new_inputs = build_case("images")
    serving_module = fit_detector(model, fit_inputs).for_serving()
    with pytest.raises(SetupError, match="add the batch dimension"):
        serving_module(new_inputs[0])
    with pytest.raises(SetupError, match="add the batch dimension"):
        serving_module.to_onnx("model.onnx", new_inputs[0])
    with pytest.raises(SetupError, match="empty batch"):
        serving_module.to_onnx("model.onnx", new_inputs[:0])
    with pytest.warns(NoiseGradWarning, match=r"\[3, 8, 8\], and these have \[3, 12, 12\]"):
        serving_module(torch.zeros(2, 3, 12, 12))
    serving_module(torch.zeros(2, 3, 12, 12))


def test_logit_score_compiles_to_one_graph():
    torch.manual_seed(0)
    detector = fit_detector(nn.Linear(6, 3), make_blobs(100)[0], score="entropy")
    inputs = make_ood_inputs()
    _, unusualness = torch.compile(detector.for_serving(), backend="eager", fullgraph=True)(inputs)
    torch.testing.assert_close(unusualness, detector(inputs).float())
