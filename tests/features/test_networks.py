"""A named backbone sees an image as its own library would show it, and keeps that way when stored."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from networks import timm_folder, transformers_folder
from PIL import Image

import crwn_avalanche as crwn
from crwn_avalanche import MLP, CRWNError
from crwn_avalanche._utils.digests import tensors_digest
from crwn_avalanche._utils.registry import registered
from crwn_avalanche.features.backbones import open_network, rebuilding
from crwn_avalanche.storage.checkpoint import Checkpoint

SMOOTH = F.interpolate(
    torch.rand(1, 3, 5, 7, generator=torch.Generator().manual_seed(0)), (40, 60), mode="bilinear"
)
PHOTO = Image.fromarray((SMOOTH[0] * 255).byte().permute(1, 2, 0).numpy())
X = torch.from_numpy(np.array(PHOTO)).permute(2, 0, 1)[None] / 255


def behind(folder, **options):
    model = MLP((3, 40, 60), 2, width=4, backbone=str(folder), **{"backbone_precision": "float32", **options})
    model.metadata["preprocessing"] = {"shape": [3, 40, 60], "mean": [0.0], "std": [1.0]}
    return model


@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet"])
def test_a_network_of_transformers_is_fed_as_by_its_processor(tmp_path, kind):
    network, processor = transformers_folder(tmp_path / "net", kind)
    model, pixels = behind(tmp_path / "net"), processor(PHOTO, return_tensors="pt").pixel_values
    torch.testing.assert_close(model.backbone.source.transform(X), pixels, atol=0.03, rtol=0)
    output = network.base_model(model.backbone.source.transform(X))
    expected = output.pooler_output.flatten(1) if kind == "resnet" else output.last_hidden_state[:, 0]
    torch.testing.assert_close(model.encode(X), expected, atol=1e-5, rtol=1e-4)

    crwn.save(model, tmp_path / "model")
    shutil.rmtree(tmp_path / "net")
    assert torch.equal(crwn.load(tmp_path / "model")(X), model(X))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_network_of_timm_is_fed_as_by_its_transform(tmp_path, name):
    network, timm = timm_folder(tmp_path / "net", name), pytest.importorskip("timm")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    model = behind(tmp_path / "net", backbone_output="blocks")
    seen = model.backbone.source.transform(X)
    torch.testing.assert_close(seen, transform(PHOTO)[None], atol=0.03, rtol=0)
    usual = network.forward_head(network.forward_features(seen), pre_logits=True)
    torch.testing.assert_close(model.encode(X)[:, : usual.shape[1]], usual, atol=1e-4, rtol=1e-3)
    assert len(model.backbone.widths) > 1
    smaller = behind(tmp_path / "net", backbone_size=32)
    crwn.save(smaller, tmp_path / "model")
    assert torch.equal(crwn.load(tmp_path / "model")(X), smaller(X))


def test_size_and_crop_can_be_overridden_and_blocks_hold_the_mean_patch(tmp_path):
    network, processor = transformers_folder(tmp_path)
    model = behind(tmp_path, backbone_size=8, backbone_crop=False, backbone_output="blocks")
    whole = processor(
        PHOTO.resize((8, 8), Image.BICUBIC), do_resize=False, do_center_crop=False, return_tensors="pt"
    )
    torch.testing.assert_close(model.backbone.source.transform(X), whole.pixel_values, atol=0.03, rtol=0)
    tokens = network(model.backbone.source.transform(X)).last_hidden_state
    assert model.backbone.widths == [8] * 8
    torch.testing.assert_close(model.encode(X)[:, :16], torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    rough = behind(tmp_path, backbone_size=8, backbone_crop=False, backbone_precision="bfloat16").encode(X)
    assert F.cosine_similarity(rough, tokens[:, 0]) > 0.99 and not torch.equal(rough, tokens[:, 0])


def test_a_model_of_format_1_keeps_its_plain_bilinear_stretch(tmp_path, monkeypatch):
    network = timm_folder(tmp_path / "net")
    model = behind(tmp_path / "net")
    crwn.save(model, tmp_path / "old")
    checkpoint = Checkpoint(tmp_path / "old")
    document = checkpoint.read()
    del document["model"]["network"], document["model"]["arguments"]["backbone_precision"]
    document["model"]["arguments"]["backbone"] = "timm/test_resnet"
    for part, name in document["model"]["files"].items():
        checkpoint.put(part, checkpoint.get(name))
    checkpoint.commit(document)
    head = tmp_path / "old/checkpoint/checkpoint.json"
    head.write_text(json.dumps({**json.loads(head.read_text()), "format_version": 1}))
    stretched = (F.interpolate(X, 160, mode="bilinear") - 0.5) / 0.5
    expected = network.forward_head(network.forward_features(stretched), pre_logits=True)
    torch.testing.assert_close(crwn.load(tmp_path / "old").encode(X), expected, atol=1e-5, rtol=1e-4)


# These train their backbone or need a transformer, and are in models/test_network_methods.py.
@pytest.mark.parametrize(
    "name", sorted(registered("model").keys() - {"APER", "CODAPrompt", "EASE", "SLCA", "SharedNet"})
)
def test_every_model_takes_a_backbone_and_hides_it_from_plugins(name):
    options = {"units": 20} if name in ("ClosedFormNet", "RanPAC") else {}
    options["network" if name in ("ModulatedNet", "NetworkBaseline") else "backbone"] = torch.nn.Conv2d(
        3, 2, 3
    )
    model = registered("model")[name]((3, 4, 4), 2, **options)
    model.add_task(0)
    assert model(torch.rand(5, 3, 4, 4), 0).shape == (5, 2) and model.in_features == 8
    assert not [key for key, _ in model.named_parameters() if "backbone" in key]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone_size": 0}, "backbone_size"),
        ({"backbone_size": 10**6}, "GiB"),
        ({"backbone_crop": 2}, "backbone_crop"),
        ({"backbone_output": "all"}, "backbone_output"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    transformers_folder(tmp_path)
    with pytest.raises(CRWNError, match=message):
        behind(tmp_path, **options)
    with pytest.raises(CRWNError, match="not a folder with a network"):
        behind(tmp_path / "nothing")


def test_a_task_file_without_a_record_of_the_view_gets_the_plain_stretch(tmp_path):
    timm_folder(tmp_path / "net")
    old, fresh = (crwn.FlyNet((3, 40, 60), 2, units=20, backbone=str(tmp_path / "net")) for _ in range(2))
    stretch = {"interpolation": "bilinear", "crop": None, "antialias": False}
    old.backbone.restore({"view": stretch, "precision": "float32"})
    old.add_task(0)
    crwn.save_task(old, 0, path := tmp_path / "task")
    with safetensors.safe_open(path, "pt") as file:
        about, tensors = json.loads(file.metadata()["crwn-task"]), safetensors.torch.load(path.read_bytes())
    del about["network"], about["scenario"], about["sha256"]
    about["format_version"] = 1
    header = json.dumps({**about, "sha256": tensors_digest(tensors, about)})
    safetensors.torch.save_file(tensors, tmp_path / "old", {"crwn-task": header})
    assert torch.equal(fresh(X, crwn.load_task(fresh, tmp_path / "old")), old(X, 0))


@pytest.mark.parametrize(
    "architecture",
    [
        {"model_type": "dpt", "backbone": "someone/network"},
        {"model_type": "dpt", "backbone_config": {"model_type": "timm_backbone"}},
    ],
)
def test_a_stored_network_cannot_name_one_to_download(architecture, monkeypatch):
    monkeypatch.setattr(
        "crwn_avalanche.features.backbones.from_transformers.library",
        lambda name: pytest.fail("it was built"),
    )
    description = {"library": "transformers", "architecture": architecture, "pooling": {}}
    with rebuilding(description), pytest.raises(CRWNError, match="would have to be downloaded"):
        open_network("any")
