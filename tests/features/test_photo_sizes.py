"""A photograph reaches a pretrained network at the network's size."""

import json

import numpy as np
import pytest
from networks import timm_folder
from PIL import Image

import crwn_avalanche as crwn
from crwn_avalanche.cli import main


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Photographs of 300 x 400, and a network that crops 160 px out of 168."""
    monkeypatch.chdir(tmp_path)
    timm_folder(tmp_path / "net")
    for number, colour in enumerate(np.random.default_rng(0).integers(256, size=(10, 3)).tolist()):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (400, 300), tuple(colour)).save(folder / f"{number}.jpg")
    return tmp_path


@pytest.mark.parametrize(
    ("model", "kept", "shown"),
    [
        ({"name": "MLP", "backbone": "./net"}, (168, 224), 160),
        ({"name": "MLP", "backbone": "./net", "backbone_size": 240, "backbone_crop": False}, (240, 320), 240),
        ({"name": "MLP", "backbone": "./net", "backbone_size": 320}, (300, 400), 320),
        ({"name": "ModulatedNet", "network": "./net"}, (160, 213), 160),
        ({"name": "ModulatedNet", "network": "./net", "network_size": 96}, (96, 128), 96),
    ],
)
def test_a_run_keeps_photographs_as_large_as_its_network_wants(project, model, kept, shown):
    data = {"name": "FolderTasks", "path": "photos"}
    (project / "c.yaml").write_text(json.dumps({"model": model, "data": data, "recipe": {"steps": 1}}))
    assert main(["run", "c.yaml", "--out", "run", "--report", "false"]) == 0
    assert main(["run", "c.yaml", "--out", "run", "--report", "false", "--resume"]) == 0
    stored = crwn.load("run")
    assert (stored.input_shape[1:], stored.backbone.source.transform.shape[1:]) == (kept, (shown, shown))


@pytest.mark.parametrize(("build", "key"), [(crwn.MLP, "backbone"), (crwn.ModulatedNet, "network")])
def test_photographs_that_the_default_size_has_shrunk_are_refused(project, build, key):
    def train(**options):
        benchmark = crwn.FolderTasks("photos", **options)
        model = build(benchmark.input_shape, 2, **{key: "./net"})
        crwn.CRWN(model=model, train_steps=1, evaluator=None).train(benchmark.train_stream)
        return model.task_labels

    with pytest.raises(crwn.CRWNError, match=r"300 x 400 pixels were shrunk.*min_size="):
        train()
    assert train(size=64) == [0]
