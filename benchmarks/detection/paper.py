"""The experiments of Martin and Elster, with all of their scores and the temperature scaling they suggest."""

from functools import partial

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

from benchmarks.scenarios import from_scratch
from benchmarks.scenarios.scenario import Scenario
from benchmarks.shared import networks
from benchmarks.shared.cli import create_argument_parser
from benchmarks.shared.data import load_dataset
from benchmarks.shared.environment import DEVICE
from benchmarks.shared.results import save_figure
from benchmarks.shared.tables import print_table
from benchmarks.shared.training import load_or_train_snapshots
from benchmarks.shared.transforms import add_noise
from lightning_noisegrad import detection_auc, log_fisher_form
from lightning_noisegrad.data.inputs import Inputs
from lightning_noisegrad.detection.auc import compute_quantile_ranks
from lightning_noisegrad.detection.scores import Scorer
from lightning_noisegrad.tasks.task_runner import TaskRunner

PLOTTED_SCORES = ("entropy", "dropout_entropy", "ensemble_entropy", "fisher")
SCORES = ("error_probability", *PLOTTED_SCORES, "tempered_fisher")
ENSEMBLE_SIZE = 5
MAX_SCORED_COUNT = 1000
LATENT_SIZE = 16
DOG_LABEL = 1


def compute_score_table(model, tensor, score_names, ensemble=None):
    inputs = Inputs.from_value(tensor)
    with TaskRunner.open(model, inputs) as runner:
        return Scorer(score_names, ensemble).compute_table(runner, inputs)


class Experiment:
    """An ensemble and a network with dropout, all trained alike. `model` is the ensemble's first member.

    `build_scenario` takes the keyword `dropout`.
    """

    def __init__(self, name, build_scenario, epoch_count, seed, dropout_score="dropout_entropy"):
        def train_network(index, dropout):
            torch.manual_seed(100 * seed + index)
            scenario = build_scenario(dropout=dropout)
            snapshots = load_or_train_snapshots(
                f"paper-{name}-{seed}-{index}", scenario.model, *scenario.train_data, [epoch_count]
            )
            return snapshots[epoch_count], scenario

        self.ensemble = [train_network(index, dropout=0.0)[0] for index in range(ENSEMBLE_SIZE)]
        self.model = self.ensemble[0]
        self.dropout_model, self.scenario = train_network(ENSEMBLE_SIZE, dropout=0.5)
        self.dropout_score = dropout_score
        inputs, labels = self.scenario.validation_data
        self.temperature = self._fit_temperature(inputs[-500:], labels[-500:])
        self.reference_scores = self.compute_scores(inputs[:MAX_SCORED_COUNT])

    def _fit_temperature(self, inputs, labels):
        logits = self.compute_logits(inputs)
        candidates = torch.logspace(-0.5, 1.5, 81).tolist()
        return min(candidates, key=lambda temperature: F.cross_entropy(logits / temperature, labels))

    @torch.no_grad()
    def compute_logits(self, inputs):
        return self.model(inputs.to(DEVICE)).cpu()

    def compute_scores(self, inputs):
        """Return a table with a column for each of `SCORES`."""
        score_names = ["error_probability", "entropy", "fisher", "ensemble_entropy"]
        table = compute_score_table(self.model, inputs, score_names, self.ensemble)
        dropout_table = compute_score_table(self.dropout_model, inputs, [self.dropout_score])
        table["dropout_entropy"] = dropout_table[self.dropout_score]
        table["tempered_fisher"] = log_fisher_form(
            self.model, inputs, forward=lambda model, batch: model(batch) / self.temperature
        )
        return table

    def compute_aucs(self, ood_inputs, in_dist_inputs=None):
        """Return the AUC of each of `SCORES`, by default against the validation inputs."""
        in_dist = self.reference_scores if in_dist_inputs is None else self.compute_scores(in_dist_inputs)
        ood = self.compute_scores(ood_inputs[:MAX_SCORED_COUNT])
        return torch.tensor([detection_auc(in_dist[score], ood[score]) for score in SCORES])

    def compute_set_aucs(self, set_name):
        return self.compute_aucs(self.scenario.ood_sets[set_name])

    def compute_normalized_scores(self, inputs):
        """Return each score as its quantile rank among the validation inputs."""
        table = self.compute_scores(inputs)
        return {
            score: compute_quantile_ranks(table[score], self.reference_scores[score].sort().values)
            for score in SCORES
        }


class DigitVae:
    """A variational autoencoder for 28x28 digits."""

    def __init__(self):
        self.encoder = networks.build_mlp(784, 400, 2 * LATENT_SIZE).to(DEVICE)
        self.decoder = networks.build_mlp(LATENT_SIZE, 400, 784).to(DEVICE)

    def fit_digits(self, digits, epoch_count=40):
        parameters = nn.ModuleList([self.encoder, self.decoder]).parameters()
        optimizer = torch.optim.Adam(parameters, 2e-3, fused=True)
        for _ in range(epoch_count):
            for batch in digits[torch.randperm(len(digits))].flatten(1).to(DEVICE).split(500):
                mean, log_variance = self.encoder(batch).chunk(2, 1)
                logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
                kl_divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
                reconstruction_loss = F.binary_cross_entropy_with_logits(logits, batch, reduction="sum")
                optimizer.zero_grad()
                (reconstruction_loss + kl_divergence).backward()
                optimizer.step()

    @torch.no_grad()
    def interpolate_digits(self, start_digits, end_digits, weight):
        """Decode the latent point at `weight` between the two: 0 gives the start and 1 the end."""
        start = self.encoder(start_digits.flatten(1).to(DEVICE))[:, :LATENT_SIZE]
        end = self.encoder(end_digits.flatten(1).to(DEVICE))[:, :LATENT_SIZE]
        return self.decoder(start + weight * (end - start)).sigmoid().view(-1, 1, 28, 28).cpu()


def plot_score_curves(axes, title, experiment, generate_inputs):
    """Plot the mean of each normalized score on `generate_inputs(λ)`, for λ from 0 to 1."""
    lambdas = [index / 20 for index in range(21)]
    tables = [experiment.compute_normalized_scores(generate_inputs(value)) for value in lambdas]
    for score in PLOTTED_SCORES:
        means = [table[score].mean() for table in tables]
        axes.plot(lambdas, means, label=score, linewidth=3 if score == "fisher" else 1.2)
    axes.set(title=title, xlabel="λ", ylabel="normalised score", ylim=(0, 1))


def plot_interpolations(digits, scenes, interpolate_digits):
    """Save the scores along two paths: `interpolate_digits(λ)`, and scenes with noise of σ = λ."""
    figure = Figure((11, 3.6))
    digit_axes, scene_axes = figure.subplots(1, 2)
    photos = scenes.scenario.validation_data[0][:200]
    plot_score_curves(digit_axes, "From a 4 to a 9, through a VAE", digits, interpolate_digits)
    plot_score_curves(scene_axes, "Scenes with noise", scenes, partial(add_noise, photos))
    digit_axes.legend(frameon=False)
    save_figure(figure, "along_lambda")


def plot_misclassification(experiment, dog_images):
    """Save the paper's Figure 8: the scores of dogs against their brightness."""
    scores = experiment.compute_normalized_scores(dog_images)
    is_correct = experiment.compute_logits(dog_images).argmax(1) == DOG_LABEL
    brightness = dog_images.mean((1, 2, 3))
    ood_threshold = experiment.scenario.ood_sets["dark dogs"].mean((1, 2, 3)).max()
    groups = (is_correct, "0.2", "classified as a dog"), (~is_correct, "#d55e00", "classified as a cat")
    figure = Figure((10, 4))
    for axes, score in zip(figure.subplots(1, 2, sharey=True), ("ensemble_entropy", "fisher"), strict=True):
        for rows, color, label in groups:
            axes.scatter(scores[score][rows], brightness[rows], 7, color, label=label)
        axes.axhline(ood_threshold, linestyle="--", label="darker dogs: not in training")
        axes.set(xlabel=f"normalised {score}")
    figure.axes[0].set(ylabel="brightness")
    figure.legend(*axes.get_legend_handles_labels(), loc="upper center", ncols=3, frameon=False)
    save_figure(figure, "misclassification")


def build_mnist(data_directory, dropout):
    mnist = load_dataset(data_directory, "mnist")
    return Scenario(
        model=networks.build_lenet(dropout=dropout),
        train_data=(mnist.train_inputs, mnist.train_labels),
        validation_data=(mnist.test_inputs, mnist.test_labels),
        ood_sets={},
    )


def run_experiments(data_directory, seed, should_plot):
    """Return `{experiment name: the AUC of each of SCORES}`."""
    build_scenes = partial(from_scratch.build_scenes, data_directory, seed)
    build_cards = partial(from_scratch.build_credit_cards, data_directory, seed, use_paper_split=True)
    build_dogs = partial(from_scratch.build_dark_dogs, data_directory, seed)
    digits = Experiment("mnist", partial(build_mnist, data_directory), 4, seed, "gaussian_dropout_entropy")
    scenes = Experiment("scenes", build_scenes, 15, seed)
    cards = Experiment("cards", build_cards, 20, seed)
    dogs = Experiment("dogs", build_dogs, 8, seed)

    train_digits, _, test_digits, test_labels = load_dataset(data_directory, "mnist")
    vae = DigitVae()
    vae.fit_digits(train_digits)
    nine = test_digits[test_labels == 9][:1]
    if should_plot:
        fours = test_digits[test_labels == 4][:200]
        plot_interpolations(digits, scenes, partial(vae.interpolate_digits, fours, nine))
        pets = load_dataset(data_directory, "dogs_vs_cats")
        plot_misclassification(dogs, pets.test_inputs[pets.test_labels == DOG_LABEL])
    return {
        "MNIST, halfway to a 9": digits.compute_aucs(
            ood_inputs=vae.interpolate_digits(test_digits[1000:2000], nine, 0.5),
            in_dist_inputs=vae.interpolate_digits(test_digits[:1000], nine, 0.0),
        ),
        "Scenes, green inverted": scenes.compute_set_aucs("green inverted"),
        "Scenes, noise of 0.3": scenes.compute_set_aucs("noisy scenes"),
        "Credit cards": cards.compute_set_aucs("other transactions"),
        "Dark dogs, epoch 8": dogs.compute_set_aucs("dark dogs"),
    }


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    runs = [run_experiments(options.data, seed, should_plot=seed == 0) for seed in range(options.seeds)]
    rows = [[name, *torch.stack([run[name] for run in runs]).mean(0).tolist()] for name in runs[0]]
    print_table(("Experiment", *SCORES), rows)


if __name__ == "__main__":
    main()
