"""Checkpoints and task files: safetensors with JSON, never a pickle."""
