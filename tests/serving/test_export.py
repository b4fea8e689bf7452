import json
import sys

import numpy as np
import pytest
import torch
from torch import nn

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, export_onnx
from crwn_avalanche.cli import main
from crwn_avalanche.data.preprocessing import resize
from crwn_avalanche.models.routing.router import Router

onnxruntime = pytest.importorskip("onnxruntime")

MEAN, STD = torch.tensor([0.4, 0.5, 0.6])[:, None, None], 0.25


def make(kind="FlyNet", **arguments):
    model = getattr(crwn, kind)((3, 10, 10), 4, **arguments).eval()
    for label in (7, 2):
        model.add_task(label)
        for parameter in model.task(label).parameters():
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=model.generator("trained", label))
    model.metadata = {
        "task_names": {"7": "day", "2": "night"},
        "task_classes": {"7": [0, 1, 2, 3], "2": [1, 3]},
        "class_names": list("abcd"),
        "preprocessing": {"shape": [3, 10, 10], "mean": MEAN.flatten().tolist(), "std": [STD]},
    }
    return model


def images(count, height=10, width=10):
    return torch.rand(count, 3, height, width, generator=torch.Generator().manual_seed(count))


def run(session, x, task=None):
    return session.run(None, {"inputs": x.numpy()} | ({} if task is None else {"task": np.array(task)}))


def assert_agree(model, session, tasks):
    for x in (images(1), images(130), images(2, 37, 6)):
        for task in tasks:
            with torch.no_grad():
                expected = model((resize(x, (10, 10)) - MEAN) / STD, task).numpy()
            assert np.abs(expected).max() > 1e-2
            np.testing.assert_allclose(run(session, x, task)[0], expected, rtol=0, atol=1e-4)


def exported(model, folder, **options):
    export_onnx(model, folder / "model.onnx", **options)
    return onnxruntime.InferenceSession(folder / "model.onnx")


def test_the_command_writes_one_self_describing_file(tmp_path):
    model, out = make(), tmp_path / "new" / "model.onnx"
    crwn.save(model, tmp_path)
    assert main(["export", str(tmp_path), "--out", str(out)]) == 0
    assert list(out.parent.iterdir()) == [out]
    assert b"flynet.py" not in out.read_bytes()
    session = onnxruntime.InferenceSession(out)
    assert_agree(model, session, (7, 2))

    logits, probabilities = run(session, images(5), 2)
    assert not probabilities[:, [0, 2]].any()
    assert np.allclose(probabilities[:, [1, 3]], torch.from_numpy(logits[:, [1, 3]]).softmax(1), atol=1e-6)
    about = json.loads(session.get_modelmeta().custom_metadata_map["crwn"])
    assert [(task["label"], task["name"]) for task in about["tasks"]] == [(7, "day"), (2, "night")]
    with pytest.raises(Exception, match="out of data bounds"):
        run(session, images(1), 3)

    content = out.read_bytes()
    with pytest.raises(CRWNError, match="--overwrite"):
        crwn.export_onnx(crwn.load(tmp_path), out)
    assert out.read_bytes() == content


@pytest.mark.parametrize("kind", ["NeuroModNet", "SupSupNet", "PSPNet", "BatchEnsembleNet", "MLP"])
def test_onnxruntime_agrees_with_torch(tmp_path, kind):
    model = make(kind, width=16, depth=1)
    keys = list(model.state_dict())
    assert_agree(model, exported(model, tmp_path), (7, 2) if model.needs_task_labels else (None,))
    assert list(model.state_dict()) == keys


def test_a_backbone_and_a_router_go_inside(tmp_path):
    torch.manual_seed(0)
    model = make(backbone=nn.Sequential(nn.Conv2d(3, 2, 5, 2), nn.BatchNorm2d(2)))
    model.router = Router(components=2)
    for label in (7, 2):
        model.router.fit_task(
            model, label, [((images(40 + label) - MEAN) / STD, torch.arange(40 + label) % 2)]
        )
    assert_agree(model, exported(model, tmp_path, routed=True), (None,))


@pytest.mark.parametrize("linear", [False, True])
def test_a_centroid_net_is_exported_with_either_read_out(tmp_path, linear):
    model = make("CentroidNet", centroids=8)
    model.partial_fit((images(60) - MEAN) / STD, torch.arange(60) % 4)
    if linear:
        model.readout.settings[1] = 0
        model.readout.restore(model.memory)
    export_onnx(model, tmp_path / "model.onnx")
    assert_agree(model, onnxruntime.InferenceSession(tmp_path / "model.onnx"), [None])


def test_what_cannot_be_exported(tmp_path, monkeypatch):
    with pytest.raises(CRWNError, match="learned no task"):
        export_onnx(crwn.FlyNet(8), tmp_path / "a.onnx")
    with pytest.raises(CRWNError, match="needs a model with a router"):
        export_onnx(make(), tmp_path / "a.onnx", routed=True)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(CRWNError, match=r"pip install onnx"):
        export_onnx(make(), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_no_floor_is_published_before_it_rests_on_enough_examples(tmp_path):
    model = crwn.NCM(4, 2)
    model.partial_fit(torch.eye(4).repeat(3, 1), torch.arange(12) % 2)
    about = json.loads(exported(model, tmp_path).get_modelmeta().custom_metadata_map["crwn"])
    assert model.catalog.calibration is not None and about["unknown_below"] is None
