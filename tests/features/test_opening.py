"""A network that would give wrong or unrepeatable features is refused, with the cause."""

import http.server
import json
import threading

import pytest
import safetensors.torch
import torch
from networks import timm_folder, transformers_folder
from torch import nn

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError

hf, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
hub = pytest.importorskip("huggingface_hub.constants")
X = torch.rand(3, 3, 20, 20, generator=torch.Generator().manual_seed(0))


def behind(backbone, **options):
    model = crwn.NCM((3, 20, 20), 2, backbone=backbone, backbone_precision="float32", **options)
    model.metadata["preprocessing"] = {"shape": [3, 20, 20], "mean": [0.0], "std": [1.0]}
    return model


def without(folder, ending):
    weights = safetensors.torch.load((file := folder / "model.safetensors").read_bytes())
    del weights[next(key for key in weights if key.endswith(ending))]
    safetensors.torch.save_file(weights, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("write", "key"),
    [
        (transformers_folder, "norm1.bias"),
        (transformers_folder, "cls_token"),
        (timm_folder, "conv1.weight"),
        (timm_folder, "bn1.bias"),
    ],
)
def test_one_missing_weight_is_an_error(tmp_path, write, key):
    write(tmp_path)
    without(tmp_path, key)
    with pytest.raises(CRWNError, match=key):
        behind(tmp_path)


def test_a_missing_weight_that_no_feature_depends_on_is_not(tmp_path):
    transformers_folder(tmp_path)
    whole = behind(tmp_path).encode(X)
    without(tmp_path, "mask_token")
    assert torch.equal(behind(tmp_path).encode(X), whole)


def test_preprocessing_that_is_more_than_ours_is_refused(tmp_path, monkeypatch):
    timm_folder(tmp_path)
    create = timm.data.create_transform
    monkeypatch.setattr(timm.data, "create_transform", lambda **c: lambda image: create(**c)(image).flip(1))
    with pytest.raises(CRWNError, match="does more than resize, crop and normalise"):
        behind(tmp_path)


def test_a_processor_that_keeps_oblong_images_oblong_needs_a_stretch(tmp_path):
    transformers_folder(tmp_path)
    hf.BitImageProcessor(size={"shortest_edge": 16}, do_center_crop=False).save_pretrained(tmp_path)
    with pytest.raises(CRWNError, match="backbone_crop to false"):
        behind(tmp_path)
    assert behind(tmp_path, backbone_crop=False).encode(X).shape == (3, 8)


class Masking(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, training=True)


@pytest.mark.parametrize("module", [Masking(), nn.BatchNorm2d(3, track_running_stats=False)])
def test_a_module_whose_features_vary_is_refused(module):
    with pytest.raises(CRWNError, match="other features from batch to batch"):
        behind(module)


def test_a_parameter_that_is_added_to_a_backbone_is_refused():
    model = crwn.MLP((3, 20, 20), 2, backbone=(network := nn.Sequential(nn.Conv2d(3, 2, 3))))
    network.append(nn.Conv2d(2, 2, 1))
    with pytest.raises(CRWNError, match=r"1\.weight asks for gradients"):
        model.add_task(0)


@pytest.mark.parametrize(
    ("write", "side"), [(transformers_folder, 20), (lambda folder: timm_folder(folder, "test_vit"), 32)]
)
def test_every_pixel_lies_in_a_patch(tmp_path, write, side):
    write(tmp_path)
    model, edged = behind(tmp_path, backbone_size=18, backbone_crop=False), X.clone()
    edged[:, :, -1] = 0
    assert model.backbone.source.transform.shape == (3, side, side)
    assert not torch.equal(model.encode(X), model.encode(edged))


def test_networks_that_differ_only_in_their_config_do_not_share_stored_features(tmp_path):
    for name, epsilon in (("a", 1e-6), ("b", 1.0)):
        transformers_folder(tmp_path / name)
        config = json.loads((file := tmp_path / name / "config.json").read_text())
        file.write_text(json.dumps({**config, "layer_norm_eps": epsilon}))
    one, other = behind(tmp_path / "a"), behind(tmp_path / "b")
    own = other.encode(X)
    with one.storing():
        assert not torch.allclose(one.encode(X), own)
    assert torch.equal(other.encode(X), own)


def test_a_network_of_the_hub_keeps_its_arguments_and_tells_its_revision(tmp_path, monkeypatch):
    revision, arguments = "a" * 40, {"global_pool": "max"}
    network = timm.create_model("test_resnet", num_classes=0, **arguments).eval()
    folder = tmp_path / "models--me--net" / "snapshots" / revision
    timm.models._hub.save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    crwn.save(model := behind(f"hf-hub:me/net@{revision}"), tmp_path / "saved")
    loaded = crwn.load(tmp_path / "saved")
    torch.testing.assert_close(loaded.encode(X), network(model.backbone.source.transform(X)))
    about = loaded.backbone.provenance()
    assert about == model.backbone.provenance()
    assert (about["revision"], about["library_version"]) == (revision, timm.__version__)


@pytest.mark.parametrize("name", ["me/net", "hf-hub:me/net"])
@pytest.mark.parametrize(
    ("code", "cause"),
    [("GatedRepo", "is gated"), ("RepoNotFound", "no such repository"), (None, "not been downloaded")],
)
def test_the_hubs_refusal_keeps_its_cause(tmp_path, monkeypatch, name, code, cause):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        place = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": place, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": code is None}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = place + "/{repo_id}/resolve/{revision}/{filename}"
        settings["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = True
        for key, value in settings.items():
            monkeypatch.setattr(hub, key, value)
        try:
            with pytest.raises(CRWNError, match=cause):
                behind(name)
        finally:
            server.shutdown()
