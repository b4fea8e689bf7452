"""Task-specific changes inside a pretrained network: finding its layers, changing them, and merging."""
