"""Avalanche benchmarks and strategies."""
