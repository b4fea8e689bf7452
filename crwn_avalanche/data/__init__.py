"""Files, transforms and batches, in plain torch."""
