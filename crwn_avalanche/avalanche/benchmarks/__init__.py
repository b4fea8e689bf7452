"""Avalanche streams."""

import crwn_avalanche.avalanche.seam  # noqa: F401  (imports Avalanche quietly)
