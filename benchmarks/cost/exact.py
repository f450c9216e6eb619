"""A checkpoint from the Hugging Face hub: the error of its Fisher form, and the callbacks' peak memory.

The images are random crops of the two photographs that ship with scikit-learn.
"""

import resource
import tempfile

import torch
import transformers
from pytorch_lightning.loggers import TensorBoardLogger
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.cost.reference_fisher import compute_reference_log_fisher_form
from benchmarks.shared.classifier import ClassifierModule, create_quiet_trainer
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.tables import print_table
from lightning_noisegrad import NoiseGradMonitor, log_fisher_form

CROP_SIZE = 224
SENTENCES = [
    "A warm, funny and quietly moving film.",
    "Two hours that I will never get back.",
    "Fine, I suppose.",
]


def sample_crops(crop_count):
    """Return seeded crops with shape (`crop_count`, 3, 224, 224) and values in [-1, 1]."""
    photos = [torch.tensor(photo) for photo in load_sample_images().images]
    offsets = torch.randint(200, (crop_count, 2), generator=torch.Generator().manual_seed(0)).tolist()
    crops = []
    for index, (top, half_left) in enumerate(offsets):
        left = 2 * half_left
        crops.append(photos[index % 2][top : top + CROP_SIZE, left : left + CROP_SIZE])
    return torch.stack(crops).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


class HuggingFaceModule(ClassifierModule):
    def forward(self, inputs):
        return self.network(inputs).logits


def measure_callback_peak_gigabytes(model, image_count):
    """Validate with `NoiseGradMonitor()`, and return the peak resident memory of the process in GiB."""
    images = sample_crops(image_count)
    with (
        torch.no_grad()
    ):  # the model's predictions are the labels, so that there is an accuracy to calibrate on
        labels = torch.cat([model(batch).logits.argmax(1) for batch in images.split(8)])
    loader = DataLoader(TensorDataset(images, labels), 8)
    with tempfile.TemporaryDirectory() as log_directory:
        trainer = create_quiet_trainer(
            callbacks=[NoiseGradMonitor()], logger=TensorBoardLogger(log_directory)
        )
        (metrics,) = trainer.validate(HuggingFaceModule(model), loader, verbose=False)
    assert {"fisher/auc", "noisegrad/sigma", "seconds/heatmaps"} <= metrics.keys()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def load_text_case(checkpoint):
    """Return the model, a padded batch, and the same samples one by one without padding."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    samples = [dict(tokenizer(sentence, return_tensors="pt")) for sentence in SENTENCES]
    return model, tokenizer(SENTENCES, padding=True, return_tensors="pt"), samples


def load_image_case(checkpoint):
    """Return the model, a batch, and the same samples one by one in float64."""
    model = transformers.AutoModelForImageClassification.from_pretrained(checkpoint)
    images = sample_crops(3)
    return model, {"pixel_values": images}, [{"pixel_values": image[None].double()} for image in images]


def format_errors(actual, expected):
    return ", ".join(f"{error:.0e}" for error in (actual - expected).abs())


def main():
    parser = create_argument_parser(__doc__, needs_data=False)
    parser.add_argument("checkpoint")
    parser.add_argument("--images", type=int, default=0, help="also run the callbacks on this many images")
    options = parser.parse_args()
    load_case = load_text_case if "bert" in options.checkpoint else load_image_case
    model, batch, samples = load_case(options.checkpoint)
    peak_gigabytes = measure_callback_peak_gigabytes(model, options.images) if options.images else "-"
    float32_scores = log_fisher_form(model.cpu(), batch)
    model.double()
    expected = torch.tensor(
        [compute_reference_log_fisher_form(model, sample) for sample in samples], dtype=torch.float64
    )
    float64_scores = log_fisher_form(model, batch)
    errors = format_errors(float32_scores, expected), format_errors(float64_scores, expected)
    header = ("Checkpoint", "Errors in float32", "In float64", "Peak GB")
    print_table(header, [[options.checkpoint, *errors, peak_gigabytes]])


if __name__ == "__main__":
    main()
