"""Stored runs hold fingerprints of their data, so every later release must make the same streams."""

import contextlib
import hashlib
import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import results_of

import crwn_avalanche as crwn
from crwn_avalanche.cli import main
from crwn_avalanche.experiments.config.config import read_stored_config
from crwn_avalanche.experiments.config.sections import complete
from crwn_avalanche.experiments.run.build import build_benchmark

X = (np.arange(24 * 6 * 7 * 3) ** 2 % 251).astype(np.uint8).reshape(24, 6, 7, 3)
Y = np.arange(24) % 3


def folder(root):
    for number, (pixels, label) in enumerate(zip(X, Y, strict=True)):
        place = root / "photos" / "ab"[number % 2] / f"class {label}"
        place.mkdir(parents=True, exist_ok=True)
        # A PPM file has no compression, whose bytes could change with the library.
        Image.fromarray(pixels).save(place / f"{number}.ppm")
    return root / "photos"


def npz(root, **more):
    np.savez(root / "arrays.npz", x=X, y=Y, **more)
    return root / "arrays.npz"


def mirror(image):
    return image.flip(2)


STREAMS = {
    "rotation": lambda root, mnist: crwn.RotationMNIST(3, dataset_root=mnist, step=45),
    "rotation, held out": lambda root, mnist: crwn.RotationMNIST(
        2, dataset_root=mnist, validation_size=0.1, seed=3
    ),
    "augment": lambda root, mnist: crwn.AugmentMNIST(dataset_root=mnist, validation_size=0.2, seed=1),
    "digits": lambda root, mnist: crwn.SplitDigits(3, dataset_root=mnist, class_order=range(9, -1, -1)),
    "folder": lambda root, mnist: crwn.FolderTasks(folder(root), validation_size=0.3, seed=2),
    "one folder": lambda root, mnist: crwn.FolderTasks(folder(root) / "a", return_task_id=False),
    "npz": lambda root, mnist: crwn.NpzTasks(npz(root), memory_mb=0, mean=[0.1, 0.2, 0.3]),
    "npz with tasks": lambda root, mnist: crwn.NpzTasks(npz(root, task=np.arange(24) // 12)),
    "datasets": lambda root, mnist: crwn.DatasetTasks({"a": (X / 255, Y), "b": (list(X), Y + 2)}),
    "transforms": lambda root, mnist: crwn.TransformTasks(
        (X, Y), [None, mirror], test=(X[:6], Y[:6]), duplicates="keep"
    ),
    "transformed folder": lambda root, mnist: crwn.TransformTasks(folder(root) / "b", [mirror]),
    "transformed MNIST": lambda root, mnist: crwn.TransformTasks(mnist, [mirror], validation_size=0.1),
}
# From release 0.1.0: the last fingerprint, and a digest of all names, labels and inputs.
RECORDED = {
    "rotation": ("97717d263b2d7b1e", "eec968538d8f926e"),
    "rotation, held out": ("caf934710c83cc96", "d3519c58b4c2aeb1"),
    "augment": ("ca796985c96fe129", "39f5c1a87f38a9e4"),
    "digits": ("c0d1b2958325f827", "b1aefd992587dd8b"),
    "folder": ("bd3d7bb9b45b7bfd", "b8937c91d2fb76d1"),
    "one folder": ("fe0ba3af220a6dde", "765edbb3c22fd916"),
    "npz": ("0ffe2ad034f3589c", "e733520a5bad09c2"),
    "npz with tasks": ("acc7099bb96864b5", "bcffa39fe2344133"),
    "datasets": ("319b34fd48d4c824", "47ce15b3e552efa0"),
    "transforms": ("8af569d15d911ed8", "9ca6812be0f55836"),
    "transformed folder": ("6f4407ab2e82a266", "0b70ad10e31a4e04"),
    "transformed MNIST": ("c65749c29156b030", "3de58b8c20dea133"),
}


def summary(data):
    described = list(data.task_names), data.labels, list(data.class_names)
    digest = hashlib.sha256(repr((described, data.preprocessing, list(data.fingerprints))).encode())
    for split in (data.train, data.test, data.valid or []):
        for position, task in enumerate(split):
            digest.update(task.targets.numpy().tobytes())
            # The last bits of an interpolation depend on the processor.
            if data.task_names[position] not in ("blur", "perspective", "crop"):
                digest.update(task.inputs(torch.arange(len(task))).numpy().tobytes())
    return data.fingerprint, digest.hexdigest()[:16]


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_is_what_the_first_release_made(name, tmp_path, tiny_root):
    assert summary(STREAMS[name](tmp_path, tiny_root).data) == RECORDED[name]


def write(root, names, **tables):
    """``names(number, label)`` is the path of an image under ``root/d``, and ``tables`` give its line in a file."""
    lines = {table: [] for table in tables}
    for number, label in enumerate(Y):
        path = root / "d" / names(number, label)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(X[number % 18]).save(path)  # the last six are copies
        for table, line in tables.items():
            lines[table].append(line(number, label))
    for table, own in lines.items():
        (root / "d" / table).write_text("\n".join(own))
    return root / "d"


def row(number, label):
    return (
        "path,label,dataset\n" * (number == 0) + f"{number}.ppm,{label},{'train' if number < 12 else 'test'}"
    )


# Data that is now split otherwise, or refused.
FORMER_OPTIONS = {"duplicates": "keep", "infer_splits": False, "check_names": False, "prefer_folders": True}
REREAD = {
    "copies": lambda root: write(root, "{1}/{0}.ppm".format),
    "copies in test": lambda root: write(root, lambda n, c: f"{'train' if n < 12 else 'test'}/{c}/{n}.ppm"),
    "train and val": lambda root: write(
        root, lambda n, c: f"{'val' if 6 <= n < 12 else 'train'}/{c}/{n}.ppm"
    ),
    "a column of splits": lambda root: write(root, "{0}.ppm".format, **{"labels.csv": row}),
    "a list": lambda root: write(
        root, "{1}/{0}.ppm".format, **{"test.txt": lambda n, c: f"{c}/{n}.ppm" * (n < 3)}
    ),
    "doubtful names": lambda root: write(root, lambda n, c: f"{['cat', 'cat ', 'test'][c]}/{n}.ppm"),
}
# From commit 9f6fad4, with validation_size=0.2.
RECORDED_REREAD = {
    "copies": ("c73645f10c2328f7", "e5cc7c0aef710e00"),
    "copies in test": ("a8d51fb0f7ea8f44", "96cbfd7639eb87b2"),
    "train and val": ("88eff04c7e5bc9bb", "06a66a87ffd95540"),
    "a column of splits": ("b4c5b182cd70cc46", "2948de3c07d3eea9"),
    "a list": ("c73645f10c2328f7", "e5cc7c0aef710e00"),
    "doubtful names": ("f0b525e5ce7adad4", "25eac6a96bb3bff5"),
}


@pytest.mark.filterwarnings("ignore:in .* left out")
@pytest.mark.parametrize("name", REREAD)
def test_a_stored_config_without_the_newer_options_gives_the_stream_that_it_began_with(name, tmp_path):
    data = {"name": "FolderTasks", "path": str(REREAD[name](tmp_path)), "validation_size": 0.2}
    (tmp_path / "config.yaml").write_text(json.dumps({"format_version": 1, "data": data}))
    config = read_stored_config(tmp_path)
    assert summary(build_benchmark(complete(config, stored=config)).data) == RECORDED_REREAD[name]
    with contextlib.suppress(crwn.CRWNError):
        assert summary(build_benchmark(complete(config)).data) != RECORDED_REREAD[name]


@pytest.mark.usefixtures("undrawn")
def test_a_run_that_was_stored_without_the_newer_options_resumes_again_and_again(tmp_path):
    def run(out, *flags):
        data = ["--data=SplitClasses", f"--data.source={source}", "--data.n_experiences=3"]
        return main(["run", "naive", *data, "--recipe.steps=2", "--report=false", f"--out={out}", *flags])

    source, part, whole = REREAD["train and val"](tmp_path), tmp_path / "part", tmp_path / "whole"
    former = [f"--data.{key}={str(value).lower()}" for key, value in FORMER_OPTIONS.items()]
    assert run(whole, *former) == run(part, *former, "--tasks=1") == 0
    lines = (part / "config.yaml").read_text().splitlines()
    older = [line for line in lines if line.strip().partition(":")[0] not in FORMER_OPTIONS]
    assert len(older) == len(lines) - len(FORMER_OPTIONS)
    (part / "config.yaml").write_text("\n".join(older).replace("format_version: 2", "format_version: 1"))
    assert run(part, "--resume", "--tasks=2") == run(part, "--resume") == 0
    assert results_of(part, timings=False) == results_of(whole, timings=False)
