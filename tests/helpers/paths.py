"""Locations in the repository that tests read."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
STORED_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
