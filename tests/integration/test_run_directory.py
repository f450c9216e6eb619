"""A run directory loads wherever it has moved, and a damaged one costs only its own row in `compare`."""

import json
import ntpath
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from lightning_noisegrad import NoiseGradMonitor, SetupError, UnusualInputDetector, audit, compare
from tests.helpers.models import ClassifierModule
from tests.helpers.synthetic_data import build_loader, make_ood_inputs
from tests.helpers.training import build_trainer


class UninstalledFileSystem(MemoryFileSystem):
    protocol = "uninstalled"

    def __init__(self, *args, **kwargs):
        raise ImportError("Install the client package.")


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A run of two monitors, whose directory has then moved, and their scores by prefix."""
    root = tmp_path_factory.mktemp("finished")
    options = {"heatmaps": False, "calibration": False}
    monitors = {
        "": NoiseGradMonitor(make_ood_inputs(), **options),
        "second": NoiseGradMonitor(make_ood_inputs() + 2, prefix="second", **options),
    }
    trainer = build_trainer(*monitors.values(), logger=True, enable_checkpointing=True, default_root_dir=root)
    trainer.fit(ClassifierModule(), build_loader(), build_loader())
    scores = {prefix: monitor.detector.raw_scores(make_ood_inputs()) for prefix, monitor in monitors.items()}
    assert not torch.equal(scores[""], scores["second"])
    return Path(trainer.log_dir).rename(root / "moved"), scores


@pytest.fixture
def copy_run(finished_run):
    def copy_run_to(destination):
        return Path(shutil.copytree(finished_run[0], destination, ignore=shutil.ignore_patterns("second_*")))

    return copy_run_to


@pytest.fixture
def assert_loads(finished_run):
    def assert_loads_from(location, prefix=""):
        detector = UnusualInputDetector.from_run(location, ClassifierModule())
        assert torch.equal(detector.raw_scores(make_ood_inputs()), finished_run[1][prefix])

    return assert_loads_from


def rewrite_recorded_paths(run_directory, build_path):
    verdict_path = run_directory / "verdict.json"
    verdict = json.loads(verdict_path.read_text())
    verdict["files"] = {kind: build_path(Path(path).name) for kind, path in verdict["files"].items()}
    verdict_path.write_text(json.dumps(verdict))


@pytest.mark.parametrize(
    "recorded_directory",
    [
        "C:\\runs\\version_0\\checkpoints\\",
        "\\\\server\\share\\version_0\\checkpoints\\",
        "logs/version_0\\checkpoints\\",
        "checkpoints/",
        "uninstalled://bucket/version_0/checkpoints/",
        "unregistered://bucket/version_0/checkpoints/",
    ],
)
def test_run_loads_wherever_it_was_written(recorded_directory, copy_run, assert_loads):
    fsspec.register_implementation("uninstalled", UninstalledFileSystem)
    rewrite_recorded_paths(copy_run("run"), lambda name: recorded_directory + name)
    assert_loads("run")


def test_missing_file_in_a_bucket_without_a_client_is_named(copy_run):
    fsspec.register_implementation("uninstalled", UninstalledFileSystem)
    rewrite_recorded_paths(copy_run("run"), lambda name: f"uninstalled://bucket/lost/{name}")
    with pytest.raises(SetupError, match=r"uninstalled://bucket/lost/\S+ is gone"):
        UnusualInputDetector.from_run("run", ClassifierModule())


def test_uploaded_windows_run_loads_and_its_checkpoints_are_audited(copy_run, assert_loads, tmp_path):
    rewrite_recorded_paths(copy_run("run"), lambda name: ntpath.join("C:\\run\\checkpoints", name))
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put("run", url, recursive=True)
    assert_loads(url)
    options = {"heatmaps": False, "calibration": False}
    local, remote = (
        audit(ClassifierModule(), build_loader(), make_ood_inputs(), checkpoints=location, **options).rows
        for location in ("run", url)
    )
    assert [row["fisher/auc"] for row in remote] == [row["fisher/auc"] for row in local]
    assert [row["checkpoint"] for row in remote] == [url + row["checkpoint"][len("run") :] for row in local]


def test_link_loads_checkpoints_that_lie_beside_its_target(copy_run, assert_loads):
    (copy_run("storage/project/run") / "checkpoints").rename("storage/project/checkpoints")
    Path("link").symlink_to("storage/project/run")
    assert_loads("link")


def test_directory_of_two_monitors_loads_the_one_without_a_prefix(finished_run, assert_loads):
    directory = finished_run[0]
    assert_loads(directory)
    assert_loads(directory.parent)
    assert_loads(directory / "second_verdict.json", "second")


def test_directory_of_two_runs_is_rejected(copy_run):
    copy_run("logs/version_0")
    copy_run("logs/version_1")
    with pytest.raises(SetupError, match="has 2 verdicts"):
        UnusualInputDetector.from_run("logs", ClassifierModule())


def test_compare_follows_links_and_lists_each_run_once(copy_run):
    copy_run("logs/version_0")
    copy_run("scratch/linked")
    copy_run("unrelated")
    Path("logs/version_1").symlink_to("../scratch/linked")
    Path("logs/latest").symlink_to("version_0")
    Path("logs/version_0/cycle").symlink_to("..")
    Path("logs/project").symlink_to("..")
    Path("logs/broken").symlink_to("nowhere")
    assert [row["run"] for row in compare("logs").rows] == ["logs/version_0", "logs/version_1"]
    assert len(compare("logs", "./logs", "scratch").rows) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: b"\xff" * 9,
        lambda content: b"[]",
        lambda content: content.replace(b'"hyper_parameters"', b'"other"'),
        lambda content: content.replace(b'"shifts"', b'"other"'),
    ],
    ids=["empty", "truncated", "binary", "list", "missing entry", "missing nested entry"],
)
def test_damaged_verdict_costs_only_its_own_row(damage, copy_run):
    copy_run("logs/whole")
    verdict_path = copy_run("logs/damaged") / "verdict.json"
    verdict_path.write_bytes(damage(verdict_path.read_bytes()))
    comparison = compare("logs")
    assert [row["run"] for row in comparison.rows] == ["logs/whole"]
    assert comparison.notes[-1] == "Left out, because the verdict file is damaged: logs/damaged."
