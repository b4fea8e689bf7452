"""Measure the geometry of finished runs.

    python tests/benchmarks/geometry.py RUN...

For each run: separation, the context matrix and the reconstructions, as far as they apply. For several
runs of one stream also the joins that all their trees have. --images DIR saves the first run's matrix and
tree: the README has the matrix of paper/flynet-10d and the tree of augment.
"""

import argparse
import contextlib
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from crwn_avalanche import analysis
from crwn_avalanche.analysis.examples import training_data
from crwn_avalanche.experiments.pages.stored_run import StoredRun
from crwn_avalanche.report import geometry, style


def show(name, result):
    means = f"intra {result.intra_mean:.3f}, inter {result.inter_mean:.3f}"
    print(
        f"  {name}: {result.separation:.4f} ({means}; {result.intra.sum():,} and {result.inter.sum():,} pairs)"
    )


def separations(model, data):
    examples = max(100, 1000 // len(model.tasks))
    untrained = type(model)(**model.arguments)
    for label in model.task_labels:
        untrained.add_task(label)
    show("separation by class", analysis.class_similarity(model, data, examples=examples))
    show("  before training", analysis.class_similarity(untrained, data, examples=examples))
    show("separation by task", analysis.task_similarity(model, data, examples=examples))
    show("  before training", analysis.task_similarity(untrained, data, examples=examples))
    show(
        "  shuffled task labels", analysis.task_similarity(model, data, examples=examples, shuffle_tasks=True)
    )
    if len(model.tasks) == 36:
        show("  every third task", analysis.task_similarity(model, data, tasks=model.task_labels[::3]))


def contexts(model, data):
    after = analysis.context_matrix(model)
    count = len(after.labels)
    with contextlib.suppress(analysis.NotApplicable):
        before = analysis.context_matrix(model, initial=True)
        print(f"  largest |cosine| before training: {np.abs(before.pairs).max(initial=0):.3f}")
    if data.name.startswith("RotationMNIST") and count == 36:
        adjacent = np.isin((after.nearest - np.arange(count)) % count, (1, count - 1)).sum()
        print(f"  nearest context is an adjacent angle: {adjacent} of {count}")
        means = {10 * n: np.roll(after.cosines, -n, 1).diagonal().mean() for n in (1, 2, 3, 4, 9, 18)}
        print("  mean cosine by angle:", ", ".join(f"{angle}° {mean:.2f}" for angle, mean in means.items()))


def reconstructions(model, data):
    result = analysis.reconstruct(model, training_data(data))
    for name, denoised in (("the paper's way", False), ("noise removed", True)):
        own = result.cosines(denoised=denoised).diagonal(axis1=1, axis2=2)
        share = result.nearest_share(denoised=denoised)
        print(
            f"  {name}: {share:.1%} of {own.size} nearest to their class mean, cosine {np.nanmean(own):.2f}"
        )


def save_small(figure, path):
    Image.open(io.BytesIO(style.render(figure, "png"))).convert("RGB").quantize(256).save(path, optimize=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--images", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    trees = []
    for folder in args.runs:
        run = StoredRun(folder)
        print(f"{folder}: accuracy {run.results['mean_accuracy']:.2%}")
        for measure in (separations, contexts, reconstructions):
            try:
                measure(run.model(), run.data())
            except analysis.NotApplicable as reason:
                print(f"  {measure.__name__}: {reason}")
        with contextlib.suppress(analysis.NotApplicable):
            trees.append(analysis.phylogeny(analysis.context_matrix(run.model())))
            if len(trees[-1].order) <= 10:
                print(" ", trees[-1].newick)
    if len(trees) > 1 and len({tuple(tree.matrix.names) for tree in trees}) == 1:
        names = dict(zip(trees[0].matrix.labels, trees[0].matrix.names, strict=True))
        joins = analysis.shared_joins(trees)
        print(f"{len(joins)} of {len(names) - 2} inner joins hold in all {len(trees)} runs")
        for join in joins if len(names) <= 10 else ():
            print("  " + ", ".join(names[label] for label in sorted(join)))
    if args.images:
        args.images.mkdir(parents=True, exist_ok=True)
        matrix = geometry.context_matrix_figure(trees[0].matrix, "Cosine between contexts")
        save_small(matrix, args.images / "context-matrix.png")
        save_small(geometry.tree_figure(trees[0]), args.images / "tree.png")


if __name__ == "__main__":
    main()
