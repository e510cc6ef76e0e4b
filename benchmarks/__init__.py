"""Measurements behind docs/results.md. Run them from the repository root, as `python -m benchmarks.NAME`."""
