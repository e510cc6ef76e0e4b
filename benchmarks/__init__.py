"""Measurements behind the manual's figures. Run them from the repository root: python -m benchmarks.NAME"""
