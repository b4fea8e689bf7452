"""Classifiers whose read-out is solved in closed form."""
