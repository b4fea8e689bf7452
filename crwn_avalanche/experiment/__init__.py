"""Carrying out a run or a comparison."""
