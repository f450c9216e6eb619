"""A detector's latency, in forward passes of its model. The large models need timm and transformers."""

import statistics
from functools import partial

import torch

from benchmarks.scenarios.pretrained import RESNET, BackboneClassifier
from benchmarks.scenarios.text import MINILM
from benchmarks.shared.cli import create_argument_parser, filter_names
from benchmarks.shared.networks import build_cnn
from benchmarks.shared.tables import print_table
from benchmarks.shared.timing import compute_ratios, measure_interleaved
from lightning_noisegrad import UnusualInputDetector

BATCH_SIZES = (32, 1)
CLASS_COUNT = 10


def generate_images(image_size, batch_size):
    return torch.rand(batch_size, 3, image_size, image_size)


def generate_token_ids(batch_size):
    return torch.randint(999, 9999, (batch_size, 64))


CASES = {
    "Small CNN, 32x32": (
        partial(build_cnn, 32, CLASS_COUNT, has_batch_norm=True),
        partial(generate_images, 32),
    ),
    "ResNet-18, 224x224": (partial(BackboneClassifier, RESNET, CLASS_COUNT), partial(generate_images, 224)),
    "MiniLM, 64 tokens": (partial(BackboneClassifier, MINILM, CLASS_COUNT), generate_token_ids),
}


@torch.no_grad()
def measure_case(build_model, generate_inputs):
    """Return the relative latency of `for_serving()` at each batch size, and then that of `flag`."""
    model = build_model().eval()
    reference_batches = [generate_inputs(50) for _ in range(10)]
    detector = UnusualInputDetector.fit(model, reference_batches, unusual=generate_inputs(100).flip(1))
    functions = {"model": model, "for_serving": detector.for_serving(), "flag": detector.flag}
    latencies = {"for_serving": [], "flag": []}
    for inputs in [generate_inputs(batch_size) for batch_size in BATCH_SIZES]:
        calls = {name: partial(function, inputs) for name, function in functions.items()}
        times = measure_interleaved(calls, round_count=9)
        for name, values in latencies.items():
            values.append(statistics.median(compute_ratios(times[name], times["model"])))
    return [*latencies["for_serving"], *latencies["flag"]]


def main():
    parser = create_argument_parser(__doc__, needs_data=False)
    parser.add_argument("models", nargs="*", help="substrings of the models' names; all models by default")
    names = filter_names(CASES, parser.parse_args().models)
    header = ("Model", "`for_serving()`, batch 32", "Batch 1", "`flag`, batch 32", "Batch 1")
    print_table(header, [[name, *measure_case(*CASES[name])] for name in names])


if __name__ == "__main__":
    main()
