"""Command-line options that the benchmarks share."""

import argparse
from pathlib import Path


def create_argument_parser(description, needs_data=True):
    """Return a parser, with a required `--data` option if `needs_data`."""
    parser = argparse.ArgumentParser(description=description)
    if needs_data:
        parser.add_argument("--data", type=Path, required=True, help="the directory with the .npz files")
    return parser


def filter_names(names, substrings):
    """Return the `names` that contain one of `substrings`, or all of them if `substrings` is empty."""
    if not substrings:
        return list(names)
    return [name for name in names if any(substring in name for substring in substrings)]
