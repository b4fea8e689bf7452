"""Avalanche strategies on Lightning Fabric."""

import crwn_avalanche.avalanche.seam  # noqa: F401  (imports Avalanche quietly)
