"""Write tests/fixtures/format-1-second-release. It was run once, with commit 9f6fad4 on the PYTHONPATH.

Usage: python second_release_fixtures.py NEW_FOLDER
"""

import contextlib
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
import transformers
from PIL import Image

import crwn_avalanche as crwn
from crwn_avalanche.cli import main
from crwn_avalanche.storage import model as storage

TASKS = {"name": "FolderTasks", "path": "tasks"}
PHOTOS = {"name": "SplitClasses", "source": "photos", "n_experiences": 2, "scenario": "class"}
FLYNET = {"model": {"name": "FlyNet", "units": 40}, "data": TASKS, "recipe": {"steps": 12, "batch_size": 8}}
FROZEN = {"backbone_precision": "float32"}
RUNS = {
    "half-done": FLYNET,
    "replay": {
        **FLYNET,
        "strategy": {"name": "Replay", "mem_size": 12},
        "model": {"name": "MLP", "width": 8},
        "data": {**TASKS, "return_task_id": False},
    },
    "timm": {
        "strategy": "ClosedForm",
        "model": {"name": "NCM", "backbone": "./resnet", **FROZEN},
        "data": PHOTOS,
    },
    "vit": {
        "strategy": "ClosedForm",
        "model": {"name": "ClosedFormNet", "units": 30, "backbone": "./vit-weights", **FROZEN},
        "data": PHOTOS,
    },
    "modulated": {**FLYNET, "model": {"name": "ModulatedNet", "network": "./resnet"}},
}


def draw(folder, pattern, count, size, noise):
    """Noisy variants of a coarse pattern, enlarged to ``size`` so that they compress well."""
    Path(folder).mkdir(parents=True)
    base, draws = (
        np.random.default_rng(pattern).uniform(size=(4, 4, 3)),
        np.random.default_rng([*folder.encode()]),
    )
    for number in range(count):
        pixels = (255 * (base + noise * draws.normal(size=base.shape)).clip(0, 1)).astype(np.uint8)
        Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST).save(f"{folder}/{number}.png")


def write_images():
    for pattern, name in enumerate(["ant", "bee", "cat", "dog", "eel", "fox"]):
        for split, count in (("train", 8), ("val", 2)):
            draw(f"tasks/{'abc'[pattern // 2]}/{split}/{name}", pattern, count, (8, 8), 0.4)
            if pattern < 4:
                draw(f"photos/{split}/{name}", pattern, count, (44, 36), 0.15)
    for folder in (*Path().glob("tasks/*/train/*"), *Path().glob("photos/train/*")):
        for number in range(2):
            shutil.copy(folder / f"{number}.png", folder / f"copy-{number}.png")
    draw("more/eel", 4, 6, (30, 50), 0.15)


def write_networks():
    torch.manual_seed(0)
    arguments = {"channels": (4, 4, 4, 8), "stem_width": 4}
    network = timm.create_model("resnet10t", **arguments, num_classes=2, zero_init_last=False).eval()
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.875}
    timm.models.save_for_hf(network, "resnet", model_args=arguments, safe_serialization=True)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, patch_size=4, image_size=16, initializer_range=0.3)
    transformers.ViTModel(config).save_pretrained("vit-weights")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("vit-weights")


@contextlib.contextmanager
def stopped_when(name, far_enough):
    """Act as Ctrl-C does, right after the file of this name has been written with such a content."""
    replace, armed = Path.replace, [True]

    def stopping(partial, path):
        replace(partial, path)
        if armed and path.name == name and far_enough(json.loads(path.read_text())):
            armed.clear()
            raise KeyboardInterrupt

    with mock.patch.object(Path, "replace", stopping):
        yield


def as_if_elsewhere(model, name, value, plain=storage._plain):
    """The release stores a backbone's absolute path. Give it one that exists on no machine."""
    stored = plain(model, name, value)
    return stored.replace(str(Path.cwd()), "/project") if isinstance(stored, str) else stored


def command(line, status=0):
    assert main(line.split()) == status, line


def outputs(folder, images, task=None):
    predictions = crwn.predict(crwn.load(folder), images, task)
    return {
        "images": images,
        "task": task,
        "classes": [each.class_name for each in predictions],
        "confidences": [each.confidence for each in predictions],
    }


def write_run(name, spare):
    """Stop it after its first task, and record what it gives then, and what an unbroken run ends with."""
    Path(f"{name}.yaml").write_text(json.dumps({"report": False, **RUNS[name]}))
    with stopped_when("results.json", lambda results: len(results["accuracy_matrix"]) == 1):
        command(f"run {name}.yaml --out {name}", 130)
    command(f"run {name}.yaml --out {spare}")
    results = json.loads(Path(spare, "results.json").read_text())
    first, last = (
        [("photos/val", None)] * 2
        if RUNS[name]["data"] is PHOTOS
        else [("tasks/a/val", 0), ("tasks/c/val", 2)]
    )
    last = (last[0], None) if name == "replay" else last
    return {
        "stored": outputs(name, *first),
        "whole": outputs(spare, *last),
        **{key: results[key] for key in ("accuracy_matrix", "test_sizes")},
    }


def write_all():
    write_images()
    write_networks()
    expected = {name: write_run(name, f"whole-{name}") for name in RUNS}
    crwn.save_task(crwn.load("whole-modulated"), "c", "task-c.safetensors")
    crwn.learn("whole-vit", "more", out="grown")
    expected["grown"] = {"stored": outputs("grown", ["photos/val", "more"])}
    expected["grown"]["known"] = crwn.learn(crwn.load("grown"), "photos/train").skipped

    command("compare half-done.yaml replay.yaml --seeds 0 --tasks 2 --jobs 1 --out comparison")
    space = {"search": {"recipe.lr": {"low": 1e-3, "high": 1.0, "log": True}}}
    Path("searched.yaml").write_text(json.dumps({"report": False, **FLYNET, **space}))
    with stopped_when(
        "search.json", lambda search: sum(t["state"] == "complete" for t in search["trials"]) == 2
    ):
        command("tune searched.yaml --trials 4 --jobs 1 --out search", 130)

    benchmark, recipe = crwn.FolderTasks("tasks"), crwn.Recipe(steps=12, batch_size=8)
    module = crwn.CRWNModule(crwn.FlyNet(benchmark.input_shape, 6, units=40), recipe=recipe)
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    two = crwn.StreamDataModule(
        crwn.FolderTasks("tasks", task_order=["a", "b"], class_names=benchmark.data.class_names)
    )
    crwn.fit_stream(module, two, **quiet).save_checkpoint("lightning.ckpt")
    module = crwn.CRWNModule.load_from_checkpoint("lightning.ckpt")
    crwn.fit_stream(module, crwn.StreamDataModule(benchmark), ckpt_path="lightning.ckpt", **quiet)
    crwn.save(module.model, "whole-lightning")
    expected["lightning.ckpt"] = {
        "stored": outputs("lightning.ckpt", "tasks/b/val", 1),
        "whole": outputs("whole-lightning", "tasks/c/val", 2),
    }
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    # A comparison's events spell out the absolute path of its data.
    for folder in (*Path().glob("whole-*"), *Path().glob("comparison/*/seed-0/tensorboard")):
        shutil.rmtree(folder)
    for file in (*Path().rglob(".lock"), *Path().glob("comparison/report.html")):
        file.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as cache, contextlib.chdir(sys.argv[1]):
        os.environ["CRWN_CACHE"] = cache
        host = mock.patch.object(socket, "gethostname", lambda: "fixture")  # it names TensorBoard's files
        with host, mock.patch.object(storage, "_plain", as_if_elsewhere):
            write_all()
