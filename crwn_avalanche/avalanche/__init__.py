"""Benchmarks and strategies for Avalanche, and the fixes that its plugins and strategies need."""

import warnings

with warnings.catch_warnings():
    # Avalanche pulls in solvers and loggers that warn about parts of it which we never use.
    warnings.simplefilter("ignore")
    import avalanche.training  # noqa: F401
