"""How well the anomaly map localizes a patch from another dataset that is pasted into an image.

The patch's side is a quarter to two fifths of the image's. It needs timm and transformers.
"""

import torch

from benchmarks.scenarios.cases import load_trained_scenario
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.data import load_dataset
from benchmarks.shared.tables import print_table
from benchmarks.shared.transforms import resize_images
from lightning_noisegrad import Localisation, noisegrad
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.data.sample import Sample
from lightning_noisegrad.detection.anomaly_map import compute_anomaly_maps
from lightning_noisegrad.tasks.task_runner import TaskRunner

PATCH_DATASETS = {
    "ResNet-18 fine-tuned on scenes": "dogs_vs_cats",
    "CNN on scenes": "dogs_vs_cats",
    "ResNet-18 fine-tuned on pets": "intel_scenes",
    "DINOv2 fine-tuned on scenes": "dogs_vs_cats",
    "CNN on CIFAR": "intel_scenes",
    "Narrow ResNet-18 on animals": "intel_scenes",
}
PATCHED_IMAGE_COUNT = 100
STORED_IMAGE_SIZE = 48


def insert_patches(images, patch_images):
    """Return a copy of `images` with one of `patch_images` pasted into each, and the patches' masks.

    Where the images were upsampled from 48x48, so are the patches, so that sharpness does not reveal them.
    """
    generator = torch.Generator().manual_seed(0)
    size = images.shape[-1]
    images = images.clone()
    masks = torch.zeros(len(images), size, size)
    for image, mask, patch_image in zip(images, masks, patch_images, strict=False):
        side = int(torch.randint(size // 4, 2 * size // 5 + 1, (), generator=generator))
        top, left = torch.randint(size - side + 1, (2,), generator=generator).tolist()
        patch = resize_images(patch_image[None], round(side * min(1, STORED_IMAGE_SIZE / size)))
        image[:, top : top + side, left : left + side] = resize_images(patch, side)[0]
        mask[top : top + side, left : left + side] = 1
    return images, masks


def measure_case(case_name, data_directory):
    """Return the localisation AUC of the anomaly map, and that of the predicted class's NoiseGrad map."""
    scenario = load_trained_scenario(case_name, data_directory)
    validation_images, _ = scenario.validation_data
    patch_images = load_dataset(data_directory, PATCH_DATASETS[case_name]).test_inputs
    images, masks = insert_patches(validation_images[-PATCHED_IMAGE_COUNT:], patch_images)
    inputs = Inputs.from_value(images)
    reference = Sample.from_batches([Inputs.from_value(validation_images[:-PATCHED_IMAGE_COUNT])])
    with TaskRunner.open(scenario.model, inputs) as runner:
        anomaly_maps = torch.stack(compute_anomaly_maps(runner, reference, Sample.from_batches([inputs])))
    anomaly_maps = anomaly_maps - anomaly_maps.min()  # `Localisation` ranks absolute values
    noisegrad_maps = noisegrad(scenario.model, images, sigma=0.05, draws=4)
    return [float(Localisation()(maps, masks)) for maps in (anomaly_maps, noisegrad_maps)]


def main():
    data_directory = create_argument_parser(__doc__).parse_args().data
    rows = ([name, *measure_case(name, data_directory)] for name in PATCH_DATASETS)
    print_table(("Network", "Anomaly map", "The class's NoiseGrad map"), rows)


if __name__ == "__main__":
    main()
