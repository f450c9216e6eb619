"""Utilities that the benchmarks share: options, data, networks, training, timing and output."""
