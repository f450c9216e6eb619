"""Seven modules from libraries on PyPI, fitted as their tutorials fit them.

The forecasters and the uncertainty models predict more than one number for each label. Their expected metric
is the R² of the point forecast: the mean or the median.
"""

import numpy as np
import torch
from torch import nn

from benchmarks.modules.public_cases import (
    EPOCH_COUNT,
    TRAIN_ROWS,
    VALIDATION_ROWS,
    FitResult,
    compute_expected_accuracy,
    compute_expected_r2,
    create_loaders,
    fit_module,
)
from benchmarks.shared.geometric import patch_torchscript

CONTEXT_LENGTH = 24
HORIZON = 6


def generate_seasonal_series(series_count, length):
    """Return noisy sine waves as a DataFrame in long format."""
    import pandas as pd

    series_ids, times = np.divmod(np.arange(series_count * length), length)
    values = 5 + np.sin(times * np.pi / 6 + series_ids) + 0.2 * np.random.randn(len(times))
    return pd.DataFrame({"unique_id": series_ids.astype(str), "ds": times, "y": values})


def fit_darts_nbeats(trainer_options):
    from darts import TimeSeries
    from darts.dataprocessing.transformers import Scaler
    from darts.models import NBEATSModel

    series = Scaler().fit_transform(TimeSeries.from_dataframe(generate_seasonal_series(1, 800), "ds", "y"))
    train_series = series[:570]
    validation_series = series[570:]
    model = NBEATSModel(
        CONTEXT_LENGTH,
        HORIZON,
        num_stacks=2,
        num_layers=2,
        layer_widths=32,
        optimizer_kwargs={"lr": 0.01},
        n_epochs=EPOCH_COUNT,
        random_state=0,
        pl_trainer_kwargs=trainer_options,
    )
    model.fit(train_series, val_series=validation_series)

    # A separate Trainer computes the expected metric without the callbacks.
    trainer = type(model.trainer)(**trainer_options | {"callbacks": [], "precision": "64-true"})
    starts = range(CONTEXT_LENGTH, len(validation_series) - HORIZON + 1)
    forecasts = model.predict(HORIZON, [validation_series[:start] for start in starts], trainer=trainer)
    labels = [validation_series.values()[start : start + HORIZON, 0] for start in starts]
    predictions = [forecast.values()[:, 0] for forecast in forecasts]
    return FitResult(model.model, compute_expected_r2(labels, predictions))


def fit_forecasting_tft(trainer_options):
    from pytorch_forecasting import (
        GroupNormalizer,
        QuantileLoss,
        TemporalFusionTransformer,
        TimeSeriesDataSet,
    )

    table = generate_seasonal_series(8, 110)
    train_data = TimeSeriesDataSet(
        table[table.ds < 80],
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        min_encoder_length=CONTEXT_LENGTH // 2,
        max_encoder_length=CONTEXT_LENGTH,
        max_prediction_length=HORIZON,
        static_categoricals=["unique_id"],
        time_varying_unknown_reals=["y"],
        target_normalizer=GroupNormalizer(groups=["unique_id"]),
        add_relative_time_idx=True,
        add_target_scales=True,
        add_encoder_length=True,
    )
    validation_data = TimeSeriesDataSet.from_dataset(
        train_data, table, min_prediction_idx=80, stop_randomization=True
    )
    loaders = (
        train_data.to_dataloader(batch_size=16),
        validation_data.to_dataloader(train=False, batch_size=64),
    )
    module = TemporalFusionTransformer.from_dataset(train_data, learning_rate=0.02, loss=QuantileLoss())
    fit_module(module, loaders, trainer_options, gradient_clip_val=0.1)

    full_loader = validation_data.to_dataloader(train=False, batch_size=len(validation_data))
    inputs, (labels, _) = next(iter(full_loader))
    return FitResult(module, compute_expected_r2(labels, module.to_prediction(module(inputs)).detach()))


def fit_neuralforecast_mlp(trainer_options):
    from neuralforecast import NeuralForecast
    from neuralforecast.models import MLP

    series_count = 40
    table = generate_seasonal_series(series_count, 100)
    model = MLP(
        HORIZON,
        CONTEXT_LENGTH,
        hidden_size=32,
        num_lr_decays=1,
        learning_rate=0.01,
        max_steps=90,
        val_check_steps=30,
        **trainer_options,
    )
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(table, val_size=2 * HORIZON)

    module = forecaster.models[0].eval()
    series = torch.tensor(table.y.to_numpy()).float().view(series_count, -1)
    validation_series = series[:, -CONTEXT_LENGTH - 2 * HORIZON :]
    windows = validation_series.unfold(1, CONTEXT_LENGTH + HORIZON, 1).flatten(0, 1)
    contexts, labels = windows.split([CONTEXT_LENGTH, HORIZON], 1)
    forecasts = module(
        {"insample_y": contexts[..., None], "futr_exog": None, "hist_exog": None, "stat_exog": None}
    )
    expected_metrics = compute_expected_r2(labels, forecasts[..., 0].detach())
    return FitResult(module, expected_metrics, module.trainer_kwargs["callbacks"])


def fit_chemprop_mpnn(trainer_options):
    import chemprop
    from chemprop.data import MoleculeDatapoint, MoleculeDataset, build_dataloader

    chains = ["".join(np.random.choice(list("CCCNO"), np.random.randint(4, 12))) for _ in range(1000)]
    targets = np.array([[50.0 + 10 * chain.count("O") - 5 * chain.count("N")] for chain in chains])
    molecules = list(map(MoleculeDatapoint.from_smi, chains, targets))
    train_data = MoleculeDataset(molecules[TRAIN_ROWS])
    validation_data = MoleculeDataset(molecules[VALIDATION_ROWS])
    scaler = train_data.normalize_targets()
    validation_data.normalize_targets(scaler)

    output_transform = chemprop.nn.UnscaleTransform.from_standard_scaler(scaler)
    head = chemprop.nn.RegressionFFN(input_dim=64, hidden_dim=64, output_transform=output_transform)
    message_passing = chemprop.nn.BondMessagePassing(d_h=64)
    module = chemprop.models.MPNN(
        message_passing, chemprop.nn.MeanAggregation(), head, batch_norm=True, warmup_epochs=1, max_lr=0.01
    )
    loaders = build_dataloader(train_data), build_dataloader(validation_data, shuffle=False)
    fit_module(module, loaders, trainer_options)

    # In eval mode the model undoes the scaling of the targets. During validation it does not.
    batch = next(iter(build_dataloader(validation_data, len(validation_data), shuffle=False)))
    return FitResult(module, compute_expected_r2(targets[VALIDATION_ROWS], module(batch.bmg).detach()))


def _build_uq_network(output_count):
    from lightning_uq_box.models import MLP

    return MLP(n_inputs=8, n_hidden=[50, 50], n_outputs=output_count)


def _fit_uq_module(module, inputs, labels, trainer_options):
    """Fit a module of lightning-uq-box, and return the validation labels and outputs."""
    samples = [{"input": row, "target": label} for row, label in zip(inputs, labels, strict=True)]
    fit_module(module, create_loaders(samples), trainer_options)
    return labels[VALIDATION_ROWS], module(inputs[VALIDATION_ROWS]).detach()


def _generate_heteroscedastic_data():
    inputs = torch.randn(1000, 8)
    noise = 0.5 * inputs[:, 2:3].sigmoid() * torch.randn(1000, 1)
    return inputs, inputs[:, :1] - inputs[:, 1:2] + noise


def fit_uq_classifier(trainer_options):
    with patch_torchscript():
        from lightning_uq_box.uq_methods import DeterministicClassification

    module = DeterministicClassification(_build_uq_network(3), nn.CrossEntropyLoss())
    inputs = torch.randn(1000, 8)
    labels, logits = _fit_uq_module(module, inputs, inputs[:, :3].argmax(1), trainer_options)
    return FitResult(module, compute_expected_accuracy(labels, logits.argmax(1)))


def fit_uq_mean_variance(trainer_options):
    with patch_torchscript():
        from lightning_uq_box.uq_methods import MVERegression

    module = MVERegression(_build_uq_network(2), burnin_epochs=1)
    labels, outputs = _fit_uq_module(module, *_generate_heteroscedastic_data(), trainer_options)
    return FitResult(module, compute_expected_r2(labels, outputs[:, :1]))


def fit_uq_quantiles(trainer_options):
    with patch_torchscript():
        from lightning_uq_box.uq_methods import QuantileRegression

    module = QuantileRegression(_build_uq_network(3), quantiles=[0.1, 0.5, 0.9])
    labels, outputs = _fit_uq_module(module, *_generate_heteroscedastic_data(), trainer_options)
    return FitResult(module, compute_expected_r2(labels, outputs[:, 1:2]))


CASES = {
    "darts_nbeats": fit_darts_nbeats,
    "forecasting_tft": fit_forecasting_tft,
    "neuralforecast_mlp": fit_neuralforecast_mlp,
    "chemprop_mpnn": fit_chemprop_mpnn,
    "uq_classifier": fit_uq_classifier,
    "uq_mean_variance": fit_uq_mean_variance,
    "uq_quantiles": fit_uq_quantiles,
}
