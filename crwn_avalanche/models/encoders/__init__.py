"""Fixed random encoders."""
