"""Multi-process runs on gloo. `test_examples.py` has the one in which Lightning starts the script again."""

import json
import math
import os
import socket
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_noisegrad import (
    AUCEarlyStopping,
    FisherAUCMonitor,
    NoiseGradMonitor,
    SetupError,
    UnusualInputDetector,
)
from tests.helpers.models import ClassifierModule
from tests.helpers.processes import run_in_processes
from tests.helpers.run_checks import assert_identical
from tests.helpers.scripted_scores import ScriptedScore
from tests.helpers.synthetic_data import build_loader, make_blobs, make_ood_inputs
from tests.helpers.training import MetricsRecorder, build_trainer, run_fit

OUT_OF_MEMORY_JOB = "out_of_memory"  # raises in `setup`, and so writes no result file


class ResultWriter(MetricsRecorder):
    """Writes this rank's metrics and `best_model_path` to `<job_name>-<rank>.json`."""

    def __init__(self, job_name):
        super().__init__()
        self.job_name = job_name

    def teardown(self, trainer, module, stage):
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, NoiseGradMonitor)]
        result = {
            "metrics": [
                {key: row[key] for key in row if "seconds" not in key} for row in self.recorded_metrics
            ],
            "best_model_path": monitors[0].best_model_path if monitors else "",
        }
        Path(f"{self.job_name}-{trainer.global_rank}.json").write_text(json.dumps(result))


def read_result(job_name, rank):
    return json.loads(Path(f"{job_name}-{rank}.json").read_text())


def write_best_path_after_fit(monitor):
    Path(f"after-{os.getpid()}.txt").write_text(monitor.best_model_path)


class RankZeroDataset(IterableDataset):
    """Has nine samples on rank 0, and none on the other ranks."""

    def __iter__(self):
        if torch.distributed.is_initialized() and torch.distributed.get_rank() > 0:
            return iter(())
        return iter(TensorDataset(*make_blobs(9)))


def score_or_fail_on_rank_one(module, x):
    if module.global_rank == 1 and module.current_epoch == 1:
        raise MemoryError
    return x.sum(1)


class LocalFailureModule(ClassifierModule):
    """Makes rank 1 fail once, in a computation between two collective operations."""

    def on_train_epoch_start(self):
        original_std_mean = torch.std_mean

        def raise_once(*args, **kwargs):
            torch.std_mean = original_std_mean
            raise MemoryError("out of memory")

        if self.global_rank == 1 and self.current_epoch == 1:
            torch.std_mean = raise_once


def build_validation_job(job_name, val_loader, ood_data, **job_options):
    """Train a module in this process, and return a job that validates it."""
    module = run_fit().lightning_module
    callbacks = NoiseGradMonitor(ood_data, max_samples=60), ResultWriter(job_name)

    def run_validation(**trainer_options):
        trainer = build_trainer(*callbacks, **job_options, **trainer_options)
        trainer.validate(module, val_loader, verbose=False)

    return run_validation


def build_large_ood_sets():
    return {"own": make_ood_inputs(75), "shift": "gaussian_noise"}


def build_stopping_monitor(**stopping_options):
    stopper = AUCEarlyStopping(score="scripted", **stopping_options)
    return NoiseGradMonitor(make_ood_inputs(), scores={"scripted": ScriptedScore()}, early_stopping=stopper)


def run_stop_job(**trainer_options):
    monitor = build_stopping_monitor()
    run_fit(monitor, ResultWriter("stop"), max_epochs=20, **trainer_options)
    write_best_path_after_fit(monitor)


def run_local_failure_job(**trainer_options):
    callbacks = NoiseGradMonitor(make_ood_inputs()), ResultWriter("local_failure")
    run_fit(*callbacks, module=LocalFailureModule(), max_epochs=3, **trainer_options)


def run_images_job(**trainer_options):
    monitor = NoiseGradMonitor(make_ood_inputs(), every_n_validations=1)
    run_fit(monitor, ResultWriter("images"), logger=CSVLogger("."), **trainer_options)


def run_score_failure_job(**trainer_options):
    monitor = FisherAUCMonitor(make_ood_inputs(), scores=[score_or_fail_on_rank_one])
    run_fit(monitor, ResultWriter("score_failure"), max_epochs=3, **trainer_options)


def build_ddp_jobs():
    """Return the jobs by name. Each takes the Trainer's options as keyword arguments."""
    x, y = make_blobs(7)
    # A true duplicate, which must be kept, unlike the one that `DistributedSampler` adds as padding.
    x[1] = x[0]
    y[1] = y[0]
    tiny_ood_sets = {"five": make_ood_inputs(5), "one": make_ood_inputs(1)}
    return {
        "stop": run_stop_job,
        "large": build_validation_job("large", build_loader(301), build_large_ood_sets()),
        "tiny": build_validation_job("tiny", DataLoader(TensorDataset(x, y), 2), tiny_ood_sets),
        "unsharded": build_validation_job(
            "unsharded", build_loader(), make_ood_inputs(), use_distributed_sampler=False
        ),
        "uneven": build_validation_job("uneven", DataLoader(RankZeroDataset(), 4), make_ood_inputs()),
        "local_failure": run_local_failure_job,
        "images": run_images_job,
        "score_failure": run_score_failure_job,
    }


class ShardedModule(ClassifierModule):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        if not hasattr(self.net, "reshard"):
            for module in (self.net[0], self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])


def gather_state_dict(module):
    return {
        name: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        for name, tensor in module.state_dict().items()
    }


def run_fsdp_validation_job(build_options):
    trained_module = run_fit().lightning_module
    module = ShardedModule()
    module.load_state_dict(trained_module.state_dict())
    monitor = NoiseGradMonitor(build_large_ood_sets(), max_samples=60)
    trainer = build_trainer(monitor, ResultWriter("large"), **build_options())
    trainer.validate(module, build_loader(301), verbose=False)


def run_fsdp_isolation_job(build_options):
    def train_weights(*callbacks):
        pl.seed_everything(0)
        module = ShardedModule()
        run_fit(*callbacks, module=module, **build_options())
        return gather_state_dict(module)

    monitored_weights = train_weights(NoiseGradMonitor(make_ood_inputs()), ResultWriter("isolation"))
    assert_identical(monitored_weights, train_weights())


def run_fsdp_stop_job(build_options):
    monitor = build_stopping_monitor(restore_best_weights=True)
    module = ShardedModule()
    run_fit(monitor, ResultWriter("stop"), module=module, max_epochs=20, **build_options())
    write_best_path_after_fit(monitor)
    unsharded_module = ClassifierModule()
    unsharded_module.load_state_dict(torch.load(monitor.best_model_path)["state_dict"])
    assert_identical(gather_state_dict(module), unsharded_module.state_dict())
    for path in (monitor.detector_path, monitor.best_detector_path):
        assert UnusualInputDetector.load(path, unsharded_module)(make_ood_inputs()).mean() > 0.6
    resumed_trainer = run_fit(
        module=ShardedModule(), ckpt_path=monitor.best_model_path, max_epochs=20, **build_options()
    )
    assert resumed_trainer.current_epoch == 20


def run_fsdp_out_of_memory_job(build_options):
    with mock.patch("os.sysconf", return_value=8), pytest.raises(SetupError, match="more than one has"):
        run_fit(NoiseGradMonitor(make_ood_inputs()), module=ShardedModule(), **build_options())


# Each takes a function that returns the Trainer's options, because every Trainer needs a new strategy.
FSDP_JOBS = {
    "large": run_fsdp_validation_job,
    "isolation": run_fsdp_isolation_job,
    "stop": run_fsdp_stop_job,
    OUT_OF_MEMORY_JOB: run_fsdp_out_of_memory_job,
}


def build_fsdp_options(trainer_options):
    return {**trainer_options, "strategy": pl.strategies.ModelParallelStrategy(2, 1)}


def run_worker(trainer_options, job_names):
    pl.seed_everything(0)
    if trainer_options["strategy"] == "fsdp":
        for job_name in job_names:
            FSDP_JOBS[job_name](partial(build_fsdp_options, trainer_options))
    else:
        jobs = build_ddp_jobs()
        for job_name in job_names:
            jobs[job_name](**trainer_options)


def launch_jobs(*job_names, node_count=1, **trainer_options):
    """Run the jobs on two ranks. Return the combined output, and each job's results by rank."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        port = unused_socket.getsockname()[1]
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    if trainer_options["strategy"] == "ddp_spawn":
        environments = [address]
    else:  # With `LOCAL_RANK` set, as under `torchrun`, Lightning starts no process itself.
        environments = [
            {**address, "NODE_RANK": str(node_rank), "LOCAL_RANK": str(local_rank)}
            for node_rank in range(node_count)
            for local_rank in range(trainer_options["devices"])
        ]
    worker = partial(run_worker, {"num_nodes": node_count, **trainer_options}, job_names)
    output = run_in_processes(worker, environments)
    results = {
        job_name: [read_result(job_name, rank) for rank in (0, 1)]
        for job_name in job_names
        if job_name != OUT_OF_MEMORY_JOB
    }
    return output, results


def get_common_metrics(rank_results):
    """Assert that both ranks logged the same metrics, and return them."""
    rank_zero, rank_one = rank_results
    assert rank_zero["metrics"] == [
        pytest.approx(row, abs=0, rel=0, nan_ok=True) for row in rank_one["metrics"]
    ]
    return rank_zero["metrics"]


def assert_ranks_stopped_together(output, results):
    rank_zero, rank_one = results["stop"]
    assert rank_zero == rank_one
    assert len(rank_zero["metrics"]) < 20
    best_path = rank_zero["best_model_path"]
    assert output.count(f"Checkpoint: {best_path}") == output.count("Stopped early") == 1
    assert Path(best_path).exists()
    assert {file.read_text() for file in Path().glob("after-*.txt")} == {best_path}


def assert_matches_single_process(job_name, results):
    build_ddp_jobs()[job_name]()
    (expected_metrics,) = read_result(job_name, 0)["metrics"]
    assert "fisher/auc" in expected_metrics
    for result in results[job_name]:
        assert result["metrics"] == [pytest.approx(expected_metrics, abs=1e-5)]


def test_ddp_ranks_agree_and_survive_failure_on_one_rank():
    output, results = launch_jobs(*build_ddp_jobs(), strategy="ddp", devices=2)
    assert_ranks_stopped_together(output, results)
    for job_name in ("large", "tiny", "unsharded", "uneven"):
        assert_matches_single_process(job_name, results)
    assert "noisegrad/sigma" in results["large"][0]["metrics"][0]

    for job_name, key in (("score_failure", "saturation/confidence"), ("local_failure", "fisher/auc")):
        before, during, after = (row[key] for row in get_common_metrics(results[job_name]))
        assert math.isnan(during)
        assert math.isfinite(before)
        assert math.isfinite(after)
        assert before != after
    # The failure of the monitor does not skip the calibration.
    sigmas = [row["noisegrad/sigma"] for row in get_common_metrics(results["local_failure"])]
    assert sigmas[1] > 0
    assert sigmas[0] != sigmas[1]
    assert output.count("Skipped the monitor at epoch 1") == output.count("Skipped") == 2

    metrics = get_common_metrics(results["images"])  # although only rank 0 renders the images
    assert metrics[0]["noisegrad/sigma"] != metrics[1]["noisegrad/sigma"]
    assert len(list(Path().rglob("noisegrad_heatmaps-*.png"))) == len(metrics)


def test_ddp_spawn_returns_best_model_path_to_main_process():
    assert_ranks_stopped_together(*launch_jobs("stop", strategy="ddp_spawn", devices=2))


def test_two_nodes_match_single_process():
    output, results = launch_jobs("stop", "large", node_count=2, strategy="ddp", devices=1)
    assert_ranks_stopped_together(output, results)
    assert_matches_single_process("large", results)


def test_fsdp_matches_single_process_and_leaves_training_unchanged():
    output, results = launch_jobs(*FSDP_JOBS, strategy="fsdp", devices=2)
    assert_ranks_stopped_together(output, results)
    assert_matches_single_process("large", results)
    assert get_common_metrics(results["isolation"])
    assert "Skipped" not in output
