"""Compiled CPU loops for a sparse layer with a context."""
