"""Task inference for prediction without task labels."""
