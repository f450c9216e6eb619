"""The Fisher form of popular architectures: its error in float64, and its cost in forward passes.

It needs timm and torchvision. The weights are random, with BatchNorm's statistics fitted to the inputs.
"""

import copy
import statistics
import warnings
from functools import partial

import timm
import torch
import torchvision
import transformers

from benchmarks.cost.reference_fisher import compute_reference_log_fisher_form
from benchmarks.cost.workloads import fit_batch_norm_statistics
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.tables import print_table
from benchmarks.shared.timing import compute_ratios, measure_interleaved
from lightning_noisegrad import NoiseGradWarning, log_fisher_form

CLASS_COUNT = 100
FORWARD_BATCH_SIZE = 8
TIMM_IMAGE_SIZES = {
    "resnet50": 96,
    "mobilenetv3_large_100": 128,
    "efficientnet_b0": 128,
    "convnext_tiny": 96,
    "vit_small_patch16_224": 224,
    "swin_tiny_patch4_window7_224": 224,
    "maxvit_nano_rw_256": 256,
    "levit_128s": 224,
    "beit_base_patch16_224": 224,
    "mixer_s16_224": 224,
}
TORCHVISION_IMAGE_SIZES = {
    "densenet121": 96,
    "mobilenet_v3_small": 128,
    "regnet_y_400mf": 128,
    "swin_t": 224,
    "maxvit_t": 224,
}
TEXT_CONFIGS = {
    "bert": {"num_hidden_layers": 4},
    "deberta-v2": {
        "num_hidden_layers": 4,
        "hidden_size": 384,
        "num_attention_heads": 6,
        "intermediate_size": 1536,
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "pooler_hidden_size": 384,
    },
    "t5": {"decoder_start_token_id": 0, "num_layers": 3, "num_decoder_layers": 3},
    "gpt2": {"n_layer": 4, "pad_token_id": 0},
    "llama": {
        "num_hidden_layers": 4,
        "hidden_size": 512,
        "intermediate_size": 1408,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "pad_token_id": 0,
    },
    "mpnet": {"num_hidden_layers": 4},
}
ARCHITECTURES = [*TIMM_IMAGE_SIZES, *TORCHVISION_IMAGE_SIZES, *TEXT_CONFIGS, "swin"]


def build_text_model(name):
    config = transformers.AutoConfig.for_model(name, num_labels=CLASS_COUNT, **TEXT_CONFIGS[name])
    token_ids = torch.randint(5, 1000, (32, 48))
    token_ids[:, 39] = 1 if name == "t5" else 7  # T5 classifies at its end-of-sequence token, 1
    mask = (torch.arange(48) < torch.randint(40, 49, (32, 1))).long()
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    return model.eval(), {"input_ids": token_ids * mask, "attention_mask": mask}


def build_image_model(name):
    image_size = (TIMM_IMAGE_SIZES | TORCHVISION_IMAGE_SIZES).get(name, 224)
    images = torch.randn(12 if image_size > 128 else 32, 3, image_size, image_size)
    if name == "swin":
        config = transformers.SwinConfig(num_labels=CLASS_COUNT)
        return transformers.SwinForImageClassification(config).eval(), {"pixel_values": images}
    create_model = timm.create_model if name in TIMM_IMAGE_SIZES else torchvision.models.get_model
    model = create_model(name, num_classes=CLASS_COUNT)
    with torch.no_grad():
        for weight in model.parameters():
            if not weight.any():  # a zero-initialized head or branch gives the layers before it no gradient
                weight += 0.05 * torch.randn_like(weight)
    fit_batch_norm_statistics(model, images[:6])
    return model.eval(), {"x": images}


def select_rows(inputs, rows, float_dtype=torch.float32):
    return {
        key: tensor[rows].to(float_dtype if tensor.is_floating_point() else tensor.dtype)
        for key, tensor in inputs.items()
    }


@torch.no_grad()
def run_forward(model, inputs):
    input_count = len(next(iter(inputs.values())))
    starts = range(0, input_count, FORWARD_BATCH_SIZE)
    return [model(**select_rows(inputs, slice(start, start + FORWARD_BATCH_SIZE))) for start in starts]


def measure_architecture(name):
    """Return the architecture's table row."""
    torch.manual_seed(0)
    model, inputs = build_text_model(name) if name in TEXT_CONFIGS else build_image_model(name)
    float64_model = copy.deepcopy(model).double()
    functions = {
        "fisher": partial(log_fisher_form, model, inputs),
        "forward": partial(run_forward, model, inputs),
    }
    with warnings.catch_warnings(record=True, category=NoiseGradWarning, action="always") as records:
        actual = log_fisher_form(float64_model, select_rows(inputs, slice(3), torch.float64))[0]
        times = measure_interleaved(functions, round_count=2)
    expected = compute_reference_log_fisher_form(float64_model, select_rows(inputs, slice(1), torch.float64))
    forward_pass_count = statistics.median(compute_ratios(times["fisher"], times["forward"]))
    fallback_messages = (str(record.message) for record in records if record.category is NoiseGradWarning)
    strategy = next(fallback_messages, "batched")
    return [name, f"{abs(actual - expected):.0e}", f"{forward_pass_count:.1f}", strategy]


def main():
    parser = create_argument_parser(__doc__, needs_data=False)
    parser.add_argument("names", nargs="*", default=ARCHITECTURES)
    header = ("Architecture", "Error in float64", "Forward passes", "Strategy")
    print_table(header, map(measure_architecture, parser.parse_args().names))


if __name__ == "__main__":
    main()
