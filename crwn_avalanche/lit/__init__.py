"""The Lightning module and its data."""
