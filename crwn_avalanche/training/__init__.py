"""Training code that needs neither Avalanche nor Lightning."""
