"""Errors, seeds, digests, paths and text: helpers that every layer may import."""
