"""Models that learn one context for each task."""
