"""The seam with Avalanche: all that reads its private members or works round its faults, each with its reason.

A new version of Avalanche should need changes here alone. Importing this first keeps its own import quiet.
"""

import warnings

with warnings.catch_warnings():
    # Avalanche pulls in solvers and loggers that warn about parts of it which we never use.
    warnings.simplefilter("ignore")
    import avalanche.training  # noqa: F401
