"""Benchmarks, with a directory for each question. Run one as `python -m benchmarks.<directory>.<module>`."""
