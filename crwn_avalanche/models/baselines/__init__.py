"""Published methods that are trained by gradients, to compare with."""
