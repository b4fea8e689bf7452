"""Avalanche streams. Importing this package first keeps Avalanche's own import quiet."""

import warnings

with warnings.catch_warnings():
    # Avalanche pulls in solvers and loggers that warn about parts of it which we never use.
    warnings.simplefilter("ignore")
    import avalanche.training  # noqa: F401
