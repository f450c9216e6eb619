"""The experiments of Bykov et al. on CMNIST.

Each image is a 16x16 digit at a random position on a CIFAR-10 image, and its mask is the digit's box.
"""

from functools import cache, partial
from typing import NamedTuple

import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from benchmarks.shared import networks
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.data import load_dataset
from benchmarks.shared.environment import DEVICE
from benchmarks.shared.results import save_figure
from benchmarks.shared.tables import print_table
from benchmarks.shared.training import load_or_train_snapshots
from benchmarks.shared.transforms import resize_images
from lightning_noisegrad import Faithfulness, Localisation, Robustness, calibrate_sigma, noisegrad
from lightning_noisegrad.attribution.quality import compute_magnitudes, compute_row_aucs

NETWORK_BUILDERS = {
    "LeNet": lambda width: networks.build_lenet(channel_count=3, image_size=32),
    "VGG-11": networks.build_vgg11,
    "ResNet-9": networks.build_resnet9,
    "ResNet-18": networks.build_resnet,
    "ResNet-50": partial(networks.build_resnet, depth=50),
}
METHODS = ("Baseline", "SmoothGrad", "NoiseGrad", "NoiseGrad++")
SIGMAS = (0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.45)
INPUT_SIGMAS = (0, 0.05, 0.1, 0.2)
DROPS = (0.02, 0.05, 0.1, 0.15, 0.3)
DRAW_COUNTS = (2, 4, 8, 16, 24, 48)
SMOOTHGRAD_SIGMA = 0.15
ROBUSTNESS_SIGMA = 0.02  # of the input perturbation under which the maps are compared
TEST_COUNT = 2500
CALIBRATION_COUNT = 2000  # the first test images; the explained ones come after them


class NoiseLevel(NamedTuple):
    sigma: float = 0
    input_sigma: float = 0


def generate_cmnist(digits, photos):
    """Return each digit on a random one of `photos`, and the boolean masks of the digits' boxes."""
    images = photos[torch.randint(len(photos), (len(digits),))]
    masks = torch.zeros(len(images), 32, 32, dtype=torch.bool)
    corners = torch.randint(17, (len(images), 2)).tolist()
    for image, mask, digit, (top, left) in zip(
        images, masks, resize_images(digits, 16), corners, strict=True
    ):
        box = slice(top, top + 16), slice(left, left + 16)
        image[:, *box].lerp_(torch.ones(3, 16, 16), digit)
        mask[box] = True
    return images, masks


class Experiment:
    """A trained model, with test images to calibrate on and `explained_count` others to explain."""

    def __init__(self, model, images, labels, masks, explained_count):
        self.model = model
        self.images = images[CALIBRATION_COUNT:][:explained_count]
        self.masks = masks[CALIBRATION_COUNT:][:explained_count]
        calibration_images = images[:CALIBRATION_COUNT]
        calibration_labels = labels[:CALIBRATION_COUNT]
        self.calibrate_sigma = cache(
            partial(calibrate_sigma, model, [(calibration_images, calibration_labels)])
        )
        with torch.no_grad():
            self.target = model(self.images).argmax(1)
            predictions = model(calibration_images).argmax(1).cpu()
        self.accuracy = float((predictions == calibration_labels).float().mean())
        self.baseline_aucs = self.compute_localisation_aucs(NoiseLevel())

    def compute_maps(self, noise, images, draw_count=24, seed=0):
        """Return the maps of `images`. With both kinds of noise, each has 10 draws, as in the paper."""
        if noise.sigma and noise.input_sigma:
            draw_count = 10
        return noisegrad(
            self.model,
            images,
            self.target,
            sigma=noise.sigma,
            draws=draw_count,
            input_sigma=noise.input_sigma,
            input_draws=draw_count,
            seed=seed,
        )

    def compute_localisation_aucs(self, noise):
        """Return the localisation AUC of each image."""
        magnitudes = compute_magnitudes(self.compute_maps(noise, self.images))
        return compute_row_aucs(magnitudes.flatten(1), self.masks.flatten(1))

    def compute_localisation_gains(self, sigma):
        """Return each image's localisation AUC under NoiseGrad, minus that of the plain gradient."""
        return self.compute_localisation_aucs(NoiseLevel(sigma)) - self.baseline_aucs

    def compute_quality(self, noise, draw_count=24):
        """Return localisation, faithfulness and robustness."""
        maps = self.compute_maps(noise, self.images, draw_count)
        perturbed_images = self.images + ROBUSTNESS_SIGMA * torch.randn_like(self.images)
        perturbed_maps = self.compute_maps(noise, perturbed_images, draw_count, seed=1)
        return [
            float(Localisation()(maps, self.masks)),
            float(Faithfulness()(self.model, self.images, maps)),
            float(Robustness()(maps, perturbed_maps)),
        ]

    def calibrate_noise_levels(self):
        """Return the noise levels of NoiseGrad and of NoiseGrad++ at an accuracy drop of 5%."""
        sigma = self.calibrate_sigma(drop=0.05).sigma
        joint = self.calibrate_sigma(input_noise=True)
        return NoiseLevel(sigma), NoiseLevel(joint.sigma, joint.input_sigma)


def build_experiment(data_directory, network_name, width, epoch_count, explained_count):
    """Train the network, with new backgrounds in each epoch. The weights are cached."""
    mnist = load_dataset(data_directory, "mnist")
    cifar = load_dataset(data_directory, "cifar10")
    torch.manual_seed(0)
    snapshots = load_or_train_snapshots(
        f"cmnist-{network_name}-{width}-{epoch_count}",
        NETWORK_BUILDERS[network_name](width=width),
        lambda: generate_cmnist(mnist.train_inputs, cifar.train_inputs)[0],
        mnist.train_labels,
        [epoch_count],
        batch_size=128,
        use_one_cycle=True,
    )
    torch.manual_seed(0)
    images, masks = generate_cmnist(mnist.test_inputs[:TEST_COUNT], cifar.test_inputs)
    labels = mnist.test_labels[:TEST_COUNT]
    return Experiment(snapshots[epoch_count], images.to(DEVICE), labels, masks.to(DEVICE), explained_count)


def measure_calibrated_localisation(experiment):
    """Return the cells of the paper's Table 2: localisation with the noise calibrated to a 5% drop."""
    weight_noise, joint_noise = experiment.calibrate_noise_levels()
    noise_levels = NoiseLevel(), NoiseLevel(input_sigma=SMOOTHGRAD_SIGMA), weight_noise, joint_noise
    aucs = dict(zip(METHODS, map(experiment.compute_localisation_aucs, noise_levels), strict=True))
    gains = aucs["NoiseGrad"] - experiment.baseline_aucs
    margin_of_error = 1.96 * gains.std() / len(gains) ** 0.5
    return [
        experiment.accuracy,
        weight_noise.sigma,
        *(f"{method_aucs.mean():.3f}" for method_aucs in aucs.values()),
        f"{gains.mean():+.3f} ± {margin_of_error:.3f}",
    ]


def measure_gain_fractions(experiment):
    """Return the localisation gain at each of `DROPS`, as a percentage of the best gain among `SIGMAS`."""
    best_gain = max(experiment.compute_localisation_gains(sigma).mean() for sigma in SIGMAS)
    sigmas = [experiment.calibrate_sigma(drop=drop).sigma for drop in DROPS]
    return [f"{experiment.compute_localisation_gains(sigma).mean() / best_gain:.0%}" for sigma in sigmas]


def compute_localisation_grid(experiment):
    """Return the mean localisation AUC, with shape (input σ, σ)."""
    return torch.tensor(
        [
            [experiment.compute_localisation_aucs(NoiseLevel(sigma, input_sigma)).mean() for sigma in SIGMAS]
            for input_sigma in INPUT_SIGMAS
        ]
    )


def print_best_noise_table(experiment, grid):
    """Print the paper's Table 1: each method at the noise level of its best localisation."""
    row, column = divmod(int(grid[1:, 1:].argmax()), len(SIGMAS) - 1)
    noise_levels = (
        NoiseLevel(),
        NoiseLevel(input_sigma=INPUT_SIGMAS[grid[:, 0].argmax()]),
        NoiseLevel(SIGMAS[grid[0].argmax()]),
        NoiseLevel(SIGMAS[column + 1], INPUT_SIGMAS[row + 1]),
    )
    rows = [
        [method, *map(str, noise), *(f"{value:.3f}" for value in experiment.compute_quality(noise))]
        for method, noise in zip(METHODS, noise_levels, strict=True)
    ]
    print_table(("Method", "σ", "Input σ", "Localisation", "Faithfulness", "Robustness"), rows)


def plot_grid_and_draws(experiment, grid):
    """Save the relative gain in localisation over the grid, and the quality against the number of draws."""
    weight_noise, joint_noise = experiment.calibrate_noise_levels()
    figure = Figure((12, 3.8), layout="constrained")
    grid_axes, draw_axes = figure.subplots(1, 2)

    mesh = grid_axes.pcolormesh(
        SIGMAS, INPUT_SIGMAS, grid / grid[0, 0] - 1, shading="nearest", cmap="RdBu_r", norm=CenteredNorm()
    )
    grid_axes.plot(*weight_noise, "wo", markeredgecolor="k", label="calibrated NoiseGrad")
    grid_axes.plot(*joint_noise, "ws", markeredgecolor="k", label="calibrated NoiseGrad++")
    grid_axes.set(title="ResNet-9: dAUC of localisation", xlabel="weight noise σ", ylabel="input noise σ")
    grid_axes.legend(loc="upper right")
    figure.colorbar(mesh)

    qualities = [experiment.compute_quality(weight_noise, draw_count) for draw_count in DRAW_COUNTS]
    draw_axes.plot(DRAW_COUNTS, qualities, "o-", label=["localisation", "faithfulness", "robustness"])
    draw_axes.set(title="NoiseGrad's quality against its draws", xlabel="draws", xscale="log", ylim=(0, 1))
    draw_axes.set_xticks(DRAW_COUNTS, map(str, DRAW_COUNTS))
    draw_axes.minorticks_off()
    draw_axes.legend(frameon=False)
    save_figure(figure, "cmnist")


def main():
    network_names = list(NETWORK_BUILDERS)
    parser = create_argument_parser(__doc__)
    parser.add_argument("--networks", nargs="+", default=network_names, choices=network_names)
    parser.add_argument("--width", type=int, default=64, help="16 suits a CPU")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--images", type=int, default=256)
    options = parser.parse_args()
    localisation_rows = []
    gain_rows = []
    for name in options.networks:
        experiment = build_experiment(options.data, name, options.width, options.epochs, options.images)
        localisation_rows.append([name, *measure_calibrated_localisation(experiment)])
        gain_rows.append([name, *measure_gain_fractions(experiment)])
        if name == "ResNet-9":
            grid = compute_localisation_grid(experiment)
            print_best_noise_table(experiment, grid)
            plot_grid_and_draws(experiment, grid)
    print_table(("Network", "Accuracy", "σ", *METHODS, "NoiseGrad's gain, 95% interval"), localisation_rows)
    print_table(("Share of the best σ's gain, at a drop of", *(f"{drop:.0%}" for drop in DROPS)), gain_rows)


if __name__ == "__main__":
    main()
