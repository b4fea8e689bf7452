"""Avalanche strategies on Lightning Fabric."""
