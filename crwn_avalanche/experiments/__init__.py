"""Runs, comparisons and hyperparameter searches, each with the files that it stores."""
