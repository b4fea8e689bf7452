"""Hierarchical clustering of tasks into a family tree."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
from scipy.cluster import hierarchy

from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche.analysis.contexts import ContextMatrix, require_two


@dataclasses.dataclass(frozen=True, eq=False)
class Phylogeny:
    """A dendrogram of tasks, joined pair by pair with the most similar first.

    Attributes:
        matrix: What was clustered.
        linkage: The joins in scipy's form, ``(tasks - 1, 4)``, over the rows of ``matrix``. Heights are 1 - cosine.
    """

    matrix: ContextMatrix
    linkage: np.ndarray

    @property
    def order(self) -> list[int]:
        """The rows of ``matrix`` in the order of the tree's leaves, which puts similar tasks side by side."""
        return hierarchy.leaves_list(self.linkage).tolist()

    @property
    def sorted_matrix(self) -> ContextMatrix:
        """``matrix`` in the ``order`` of the leaves, so that a family is a block on the diagonal."""
        order, matrix = self.order, self.matrix
        labels, names = [matrix.labels[row] for row in order], [matrix.names[row] for row in order]
        return ContextMatrix(matrix.cosines[np.ix_(order, order)], labels, names)

    @property
    def joins(self) -> list[frozenset[int]]:
        """The task labels under each join, from the first join to the root."""
        groups = [frozenset([label]) for label in self.matrix.labels]
        for left, right, _, _ in self.linkage:
            groups.append(groups[int(left)] | groups[int(right)])
        return groups[len(self.matrix.labels) :]

    @property
    def newick(self) -> str:
        """The tree as Newick text. A branch's length is the difference in height between its ends."""
        nodes = {row: (_quote(name), 0.0) for row, name in enumerate(self.matrix.names)}
        for number, (left, right, height, _) in enumerate(self.linkage, len(nodes)):
            children = nodes.pop(int(left)), nodes.pop(int(right))
            branches = ",".join(f"{text}:{height - below:.6f}" for text, below in children)
            nodes[number] = (f"({branches})", height)
        return nodes.popitem()[1][0] + ";"


def _quote(name: str) -> str:
    """Quote a name for Newick, which reads a bare underscore as a space and allows no line break even in quotes."""
    if re.fullmatch(r"[A-Za-z][A-Za-z0-9]*", name):
        return name
    return "'" + " ".join(name.splitlines()).replace("'", "''") + "'"


def phylogeny(matrix: ContextMatrix, *, method: str = "average") -> Phylogeny:
    """Build the tasks' family tree, by agglomerative clustering on cosine distance.

    Args:
        matrix: What ``context_matrix`` gave for two tasks or more.
        method: The distance between two groups: ``average``, ``complete`` (of their farthest members) or
            ``single`` (of their nearest).

    Examples:
        >>> cosines = np.array([[1, 0.2, 0.9], [0.2, 1, 0.4], [0.9, 0.4, 1]])
        >>> matrix = crwn.analysis.ContextMatrix(cosines, [0, 1, 2], ["day", "night", "dusk"])
        >>> [sorted(join) for join in crwn.analysis.phylogeny(matrix).joins]
        [[0, 2], [0, 1, 2]]
    """
    check_choice("method", method, ("average", "complete", "single"))
    require_two(matrix, "a tree")
    return Phylogeny(matrix, hierarchy.linkage(1 - matrix.pairs, method, optimal_ordering=True))


def shared_joins(trees: Sequence[Phylogeny]) -> list[frozenset[int]]:
    """Return the clusters of task labels that every tree has, without the root.

    Args:
        trees: One or more results of ``phylogeny`` for the same tasks, such as one for each seed.
    """
    if len({frozenset(tree.matrix.labels) for tree in trees}) != 1:
        raise CRWNError("shared_joins needs one or more trees over the same tasks")
    others = [set(tree.joins) for tree in trees[1:]]
    return [join for join in trees[0].joins[:-1] if all(join in joins for joins in others)]
