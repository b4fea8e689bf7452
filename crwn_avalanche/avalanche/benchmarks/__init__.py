"""Avalanche benchmarks, and what a model has to know of any benchmark's experiences."""
