"""A failed write leaves the earlier file whole and no temporary file, and a failed print raises nothing."""

import io
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image

from lightning_noisegrad import UnusualInputDetector
from lightning_noisegrad.data.file_io import list_files, write_file_atomically
from lightning_noisegrad.reporting.comparison import Comparison
from lightning_noisegrad.reporting.console import print_message
from lightning_noisegrad.reporting.image_loggers import list_image_loggers
from tests.helpers.models import build_small_mlp
from tests.helpers.synthetic_data import build_loader, make_ood_inputs


@contextmanager
def limit_file_size(byte_count):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def remote_directory(tmp_path):
    url = f"memory://{tmp_path.name}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_failed_detector_save_keeps_the_earlier_file():
    model = build_small_mlp()
    detector = UnusualInputDetector.fit(model, build_loader())
    detector.save("run/detector.pt")
    with pytest.raises(OSError, match="too large"), limit_file_size(1000):
        detector.save("run/detector.pt")
    assert list_files("run") == ["detector.pt"]
    inputs = make_ood_inputs()
    assert torch.equal(UnusualInputDetector.load("run/detector.pt", model)(inputs), detector(inputs))


def test_failed_page_and_image_writes_leave_no_file():
    comparison = Comparison([{"run": "first"}], [])
    (log_image,) = list_image_loggers([], "run")
    for write in (
        lambda: comparison.save("run/runs.html"),
        lambda: log_image("a", Image.new("RGB", (9, 9)), 0),
    ):
        with pytest.raises(OSError, match="too large"), limit_file_size(10):
            write()
    assert list_files("run") == []


def test_failed_remote_write_keeps_the_earlier_file(remote_directory, monkeypatch):
    path = f"{remote_directory}/lr[1]/verdict.json"
    write_file_atomically(path, b"earlier")
    open_file = MemoryFileSystem.open

    def open_and_fail(self, path, mode):
        with open_file(self, path, mode) as file:
            file.write(b"lat")
        raise OSError("connection lost")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "open", open_and_fail)
        with pytest.raises(OSError, match="connection lost"):
            write_file_atomically(path, b"later")
    assert list_files(remote_directory) == ["lr[1]/verdict.json"]
    assert fsspec.filesystem("memory").cat_file(path) == b"earlier"


@pytest.mark.parametrize("is_remote", [False, True])
def test_write_does_not_join_an_open_transaction(is_remote, remote_directory):
    write_file_atomically(f"{remote_directory}/unrelated", b"")
    url = f"{remote_directory}/verdict.json" if is_remote else "verdict.json"
    file_system, path = fsspec.url_to_fs(url)
    with suppress(KeyboardInterrupt), file_system.transaction:
        write_file_atomically(url, b"whole")
        raise KeyboardInterrupt  # This discards the transaction's files.
    assert file_system.cat_file(path) == b"whole"


def test_write_keeps_a_link_and_the_permissions():
    target = Path("target.pt")
    target.write_bytes(b"earlier")
    target.chmod(0o640)
    Path("link.pt").symlink_to(target)
    write_file_atomically("link.pt", b"later")
    assert Path("link.pt").is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"later", 0o640)


@pytest.mark.parametrize(("log_dir", "expected_directory"), [(None, "fallback"), ("logs", "logs")])
def test_images_go_to_the_fallback_directory_only_without_a_log_dir(log_dir, expected_directory):
    (log_image,) = list_image_loggers([SimpleNamespace(log_dir=log_dir)], "fallback")
    log_image("detection/roc", Image.new("RGB", (2, 3)), 7)
    assert list_files(".") == [f"{expected_directory}/pictures/detection_roc-step=7.png"]


def test_print_message_escapes_what_stdout_cannot_encode(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\n")
    monkeypatch.setattr(sys, "stdout", stream)
    print_message("é σ")
    assert stream.buffer.getvalue() == b"\xe9 \\u03c3\n"


def test_print_message_ignores_a_closed_or_missing_stdout(monkeypatch):
    closed_stream = io.StringIO()
    closed_stream.close()
    for stream in (closed_stream, None):
        monkeypatch.setattr(sys, "stdout", stream)
        print_message("Verdict")
