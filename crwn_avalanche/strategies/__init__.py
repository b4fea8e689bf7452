"""Avalanche strategies on Lightning Fabric."""

import crwn_avalanche.benchmarks  # noqa: F401  (imports Avalanche quietly)
