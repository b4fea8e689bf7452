"""Analyses of how tasks relate. They return data, and never draw, change a model or use the global generators.

An analysis that has nothing to work on raises ``NotApplicable`` with the reason.
"""

from crwn_avalanche._utils.errors import NotApplicable
from crwn_avalanche.analysis.contexts import ContextMatrix, TaskMap, context_matrix, task_map
from crwn_avalanche.analysis.phylogeny import Phylogeny, phylogeny, shared_joins
from crwn_avalanche.analysis.reconstruction import Reconstruction, reconstruct
from crwn_avalanche.analysis.similarity import Similarity, class_similarity, task_similarity

__all__ = [
    "ContextMatrix",
    "NotApplicable",
    "Phylogeny",
    "Reconstruction",
    "Similarity",
    "TaskMap",
    "class_similarity",
    "context_matrix",
    "phylogeny",
    "reconstruct",
    "shared_joins",
    "task_map",
    "task_similarity",
]
