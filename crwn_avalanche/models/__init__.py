"""Plain torch models, a file a method."""
