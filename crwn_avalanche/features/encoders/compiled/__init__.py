"""The compiled CPU kernel of a sparse layer with a context."""
