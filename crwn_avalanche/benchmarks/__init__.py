"""Avalanche streams."""

import crwn_avalanche.seam  # noqa: F401  (imports Avalanche quietly)
