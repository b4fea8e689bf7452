"""What docs/results.md says of CentroidNet: python centroids.py JOB ARGUMENT...

sizes CIFAR100_FOLDER COMPARISON PICTURE: accuracy against bytes, beside the runs under the folder COMPARISON.
growth CIFAR100_FOLDER: other orders, classes in parts, merged models, small classes, and 30 updates.
banking BANKING77_FOLDER: CRWNClassifier on sentences, beside scikit-learn's classifiers.
scale: 1,000 classes against 100, on synthetic vectors, in processor seconds.
learn MODEL RELEASED_MODEL RELEASED_CHECKOUT PHOTOS: `crwn learn` against that of a released commit, in turns.
"""

import collections
import csv
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize
from torchmetrics.functional.classification import multiclass_calibration_error

import crwn_avalanche as crwn
from crwn_avalanche.models.closed_form.centroid_net import CENTROIDS
from crwn_avalanche.report import style
from crwn_avalanche.training.features import encode_all

NETWORK = {"backbone": "facebook/dinov2-small", "backbone_crop": False}


class Cifar:
    """The features of CIFAR-100, from the feature store, and models of them."""

    def __init__(self, folder):
        self.data = crwn.SplitClasses(folder, 1).data
        self.y, self.test_y = self.data.train[0].targets, self.data.test[0].targets
        model, digests = self.model(), []
        self.x, self.test_x = (
            encode_all(model, self.data.train[0], digests),
            encode_all(model, self.data.test[0]),
        )
        self.digests = torch.cat(digests)
        self.of_class = [(self.y == label).nonzero()[:, 0] for label in range(100)]

    def model(self, *parts, kind=crwn.CentroidNet, **options):
        model = kind((3, 32, 32), 100, **NETWORK, **options).eval()
        model.metadata["preprocessing"] = self.data.preprocessing
        for rows in parts:
            model.learn_features(self.x[rows], self.y[rows], self.digests[rows])
        return model

    def right(self, model):
        return (model.classify(self.test_x, None).argmax(1) == self.test_y).double() * 100


def sizes(folder, comparison, picture):
    cifar, series = Cifar(folder), collections.defaultdict(list)
    for count in (8, 16, 32, 64, CENTROIDS):
        shuffled = [
            rows[torch.randperm(500, generator=torch.Generator().manual_seed(0))] for rows in cifar.of_class
        ]
        drawn = torch.cat([rows[:count] for rows in shuffled])
        for name, rows in (("CentroidNet", slice(None)), ("random features of examples", drawn)):
            model = cifar.model(rows, centroids=count)
            series[name].append((crwn.info(model).bytes / 1e6, float(cifar.right(model).mean())))
            print(
                f"{name}, {count} a class: {series[name][-1][0]:.2f} MB, {series[name][-1][1]:.2f}%",
                flush=True,
            )
    figure, axes = style.new_axes(
        3.6, "Split CIFAR-100 on a frozen DINOv2-S", "memory, MB", "final accuracy, %"
    )
    for number, (name, points) in enumerate(series.items()):
        axes.plot(*zip(*points, strict=True), label=name, markersize=4, **style.series_style(number))
    for file in sorted(Path(comparison).glob("*/seed-0/results.json")):
        results = json.loads(file.read_bytes())
        if (
            results["model"] != "CentroidNet"
            and results["final_accuracy"] > 0.7
            and not results["upper_bound"]
        ):
            point = results["memory_bytes"] / 1e6, 100 * results["final_accuracy"]
            axes.plot(*point, "D", color=style.GREY, markersize=4)
            name = results["name"].removeprefix("cifar100-")
            axes.annotate(name, point, (4, -3), textcoords="offset points", size=8, color=style.INK)
    axes.set_xscale("log")
    axes.set_xticks([1, 10, 100, 1000], ["1", "10", "100", "1,000"])
    axes.margins(x=0.1)
    axes.legend(loc="lower right", frameon=False, fontsize=8)
    figure.savefig(picture, dpi=style.DPI)


def growth(folder):
    cifar = Cifar(folder)
    whole = cifar.model(slice(None))
    order = torch.randperm(100, generator=torch.Generator().manual_seed(0))
    model = cifar.model(*(torch.isin(cifar.y, labels) for labels in order.tensor_split(30)))
    scores = model.classify(cifar.test_x, None)
    error = multiclass_calibration_error(model.catalog.probabilities(scores), cifar.test_y, 100, n_bins=15)
    flagged = model.catalog.calibration.is_unknown(scores).float().mean()
    print(f"whole: {cifar.right(whole).mean():.2f}%; its own estimate: {whole.catalog.estimate}")
    print(
        f"30 updates in another order: equal scores: {torch.equal(scores, whole.classify(cifar.test_x, None))}"
    )
    print(f"  calibration error {error:.3f}, {flagged:.1%} flagged", flush=True)
    tenths = [torch.cat([rows[part::10] for rows in cifar.of_class]) for part in range(10)]
    print(f"every class in ten parts: {cifar.right(cifar.model(*tenths)).mean():.2f}%", flush=True)
    model, other = cifar.model(torch.cat(tenths[:5])), cifar.model(torch.cat(tenths[5:]))
    # CIFAR has a few images under two labels, which crwn.merge would refuse.
    model.merge(other, {label: label for label in range(100)}, strict=False)
    print(f"two halves, merged: {cifar.right(model).mean():.2f}%", flush=True)

    small = order[:20]
    rows = torch.cat([rows[: 3 if label in small else 60] for label, rows in enumerate(cifar.of_class)])
    sums, is_small = cifar.model(kind=crwn.ClosedFormNet), torch.isin(cifar.test_y, small)
    sums.partial_fit(cifar.data.train[0].inputs(rows), cifar.y[rows])
    answers = sums.classify(encode_all(sums, cifar.data.test[0]), None).argmax(1)
    for name, right in (
        ("CentroidNet", cifar.right(cifar.model(rows))),
        ("crwn", (answers == cifar.test_y) * 100.0),
    ):
        print(
            f"20 classes of 3 beside 80 of 60, {name}: {right.mean():.2f}%; on those 20, {right[is_small].mean():.2f}%"
        )


def embedded(file):
    """Return the mean tokens of the questions in a file of Banking77, at unit length, and their intents."""
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, network = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    with file.open(encoding="utf-8", newline="") as lines:
        texts, intents = zip(*list(csv.reader(lines))[1:], strict=True)
    x = np.zeros((len(texts), 384), np.float32)
    for rows in np.array_split(np.argsort([len(text) for text in texts]), len(texts) // 64):
        batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        x[rows] = (network(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
    return normalize(x), np.array(intents)


def banking(folder):
    (x, y), test = (embedded(Path(folder, f"{split}.csv")) for split in ("train", "test"))
    classifier = crwn.CRWNClassifier()
    for intents in np.split(np.random.RandomState(1993).permutation(np.unique(y)), 7):
        classifier.partial_fit(x[np.isin(y, intents)], y[np.isin(y, intents)])
    print(
        f"CRWNClassifier in 7 updates: {classifier.score(*test):.2%}, {crwn.info(classifier.model_).bytes:,} bytes"
    )
    for other, grid in (
        (LogisticRegression(max_iter=1000), {"C": [1, 10, 30, 100, 1000]}),
        (KNeighborsClassifier(), {"n_neighbors": [1, 3, 5, 10, 20], "weights": ["uniform", "distance"]}),
    ):
        search = GridSearchCV(other, grid, cv=StratifiedShuffleSplit(1, test_size=0.2, random_state=0)).fit(
            x, y
        )
        print(f"{type(other).__name__} on all the data, {search.best_params_}: {search.score(*test):.2%}")


def scale():
    for modes, noise in ((1, 4.5), (4, 3.0)):
        seconds = {}
        for classes in (100, 1000):
            draws = torch.Generator().manual_seed(0)
            centres, y = (
                torch.randn(classes + 1, modes, 384, generator=draws),
                torch.arange(classes).repeat(100),
            )
            x, test_x, more = (
                centres[labels, torch.randint(modes, labels.shape, generator=draws)]
                + noise * torch.randn(len(labels), 384, generator=draws)
                for labels in (y, y[:5000], torch.full([100], classes))
            )
            ours, slda, start = crwn.CentroidNet(384), crwn.SLDA(384), time.process_time()
            ours.partial_fit(x, y)
            seconds[classes] = time.process_time() - start
            slda.partial_fit(x, y)
            scores = [f"{(model(test_x).argmax(1) == y[:5000]).float().mean():.2%}" for model in (ours, slda)]
            print(
                f"{modes} modes, {classes} classes: {seconds[classes]:.1f} s, {scores[0]}; SLDA {scores[1]}"
            )
            if modes > 1:
                start = time.process_time()
                ours.partial_fit(more, torch.full([100], classes))
                print(f"  one more class: {time.process_time() - start:.1f} s", flush=True)
        print(f"{seconds[1000] / seconds[100]:.1f} times the time")
    print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


def learn(model, released_model, released_checkout, photos):
    sides = {"this": (model, Path(crwn.__file__).parents[1]), "released": (released_model, released_checkout)}
    for _ in range(2):
        seconds = {}
        for side, (folder, checkout) in sides.items():
            with tempfile.TemporaryDirectory() as scratch:
                shutil.copytree(folder, copy := Path(scratch, "model"))
                command = [sys.executable, "-m", "crwn_avalanche", "learn", copy, Path(photos).absolute()]
                variables = os.environ | {"PYTHONPATH": str(Path(checkout).absolute()), "CRWN_CACHE": scratch}
                start = time.perf_counter()
                subprocess.run(command, cwd=scratch, env=variables, check=True, stdout=subprocess.DEVNULL)
                seconds[side] = time.perf_counter() - start
                files = sorted(file.stat().st_size for file in copy.rglob("*") if file.is_file())
                if side == "this":
                    print(f"{sum(files[:-1]) / 1e6:.1f} MB beside the backbone's {files[-1] / 1e6:.1f} MB")
        print(
            f"{seconds['this']:.1f} s against {seconds['released']:.1f} s: {seconds['released'] / seconds['this']:.2f}"
        )


if __name__ == "__main__":
    with torch.no_grad():
        {job.__name__: job for job in (sizes, growth, banking, scale, learn)}[sys.argv[1]](*sys.argv[2:])
