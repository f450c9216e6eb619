"""Runs the scripts in `examples/` in the test process."""

import runpy
import sys

from tests.helpers.paths import REPOSITORY_ROOT


def run_example(file_name, monkeypatch, *arguments):
    """Run `examples/<file_name>` as `__main__` with command-line `arguments`, and return its globals."""
    monkeypatch.setattr(sys, "argv", [file_name, *arguments])
    return runpy.run_path(str(REPOSITORY_ROOT / "examples" / file_name), run_name="__main__")
