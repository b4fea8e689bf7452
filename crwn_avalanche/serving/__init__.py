"""Using a stored model: prediction, updates and export. Imports neither Avalanche nor Lightning."""
