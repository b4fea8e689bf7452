"""Frozen feature extractors: pretrained backbones, random encoders, and the store of their results."""
