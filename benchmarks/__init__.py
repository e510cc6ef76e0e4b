"""Measurements behind docs/results.md and speed.md. Run them from the repository root: python -m benchmarks.NAME"""
