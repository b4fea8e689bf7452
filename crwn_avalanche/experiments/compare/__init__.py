"""Several configs over several seeds, and their table."""
