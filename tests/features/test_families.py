"""Each family of networks gets the pixels and gives the pooled features that its own library says."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import crwn_avalanche as crwn

hf, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")

SMOOTH = F.interpolate(
    torch.rand(1, 3, 7, 9, generator=torch.Generator().manual_seed(1)), (90, 131), mode="bilinear"
)
PHOTO = Image.fromarray((SMOOTH[0] * 255).byte().permute(1, 2, 0).numpy())
X = torch.from_numpy(np.array(PHOTO)).permute(2, 0, 1)[None] / 255

VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
VIT |= {"image_size": 32, "patch_size": 8}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 39}, "crop_size": {"height": 32, "width": 32}}
STAGES = {"hidden_sizes": [4, 4, 8, 8], "depths": [1] * 4}
EDGE = {"size": {"shortest_edge": 32}}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}

# The model's class, its config, its processor, and the processor's arguments.
TRANSFORMERS = {
    "vit": ("ViTModel", VIT, "ViT", SQUARE),
    "vit-classifier": ("ViTForImageClassification", VIT, "ViT", SQUARE),
    "deit": ("DeiTModel", VIT, "DeiT", {**CROPPED, "size": {"height": 37, "width": 37}}),
    "mae": ("ViTMAEModel", VIT, "ViT", SQUARE),
    "beit": ("BeitForImageClassification", VIT, "Beit", {**SQUARE, "do_center_crop": False}),
    "data2vec": ("Data2VecVisionForImageClassification", VIT, "Beit", {**SQUARE, "do_center_crop": False}),
    "hiera": ("HieraModel", {"embed_dim": 8, "depths": [1] * 4, "image_size": [32, 32]}, "Bit", CROPPED),
    "dinov2": ("Dinov2Model", VIT, "Bit", CROPPED),
    "dinov2-registers": ("Dinov2WithRegistersModel", VIT, "Bit", CROPPED),
    "dinov3": ("DINOv3ViTModel", {**VIT, "num_register_tokens": 4}, "DINOv3ViT", SQUARE),
    "clip": ("CLIPVisionModel", VIT, "CLIP", CROPPED),
    "siglip": ("SiglipVisionModel", VIT, "Siglip", SQUARE),
    "swin": ("SwinModel", SWIN, "ViT", SQUARE),
    "resnet": ("ResNetModel", {**STAGES, "embedding_size": 4}, "ConvNext", {**EDGE, "crop_pct": 0.875}),
    "convnext": ("ConvNextModel", STAGES, "ConvNext", {**EDGE, "crop_pct": 0.9}),
    "mobilenet": ("MobileNetV2Model", {"depth_multiplier": 0.25}, "MobileNetV2", CROPPED),
    "mobilevit": (
        "MobileViTModel",
        {"image_size": 32, "hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
        "MobileViT",
        CROPPED,
    ),
    "efficientnet": (
        "EfficientNetModel",
        {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320, "image_size": 32},
        "EfficientNet",
        SQUARE,
    ),
}
SMALL = {"depth": 2, "embed_dim": 48}
TIMM = {
    "test_resnet": {},
    "test_vit": {},
    "test_convnext": {},
    "test_efficientnet": {},
    "test_nfnet": {},
    "test_byobnet": {},
    "vit_small_patch16_dinov3": SMALL,
    "deit_tiny_distilled_patch16_224": SMALL,
    "beit_base_patch16_224": SMALL,
    "swin_tiny_patch4_window7_224": {"embed_dim": 12, "depths": [1] * 4, "num_heads": [1] * 4},
    "mobilevit_xxs": {},
}


def check(tmp_path, pixels, pooled):
    """``pooled`` is the library's function of its ``pixels``."""
    options = {"backbone": tmp_path / "net", "backbone_precision": "float32", "backbone_output": "blocks"}
    model = crwn.NCM((3, 90, 131), 2, **options)
    model.metadata["preprocessing"] = {"shape": [3, 90, 131], "mean": [0.0], "std": [1.0]}
    crwn.save(model, tmp_path / "model")
    for each in (model, crwn.load(tmp_path / "model")):
        ours = each.backbone.source.transform(X)
        assert ours.shape == pixels.shape and (ours - pixels).norm() < 0.02 * (pixels - pixels.mean()).norm()
        features, wanted = each.encode(X).split(each.backbone.widths, 1), pooled(ours).flatten(1)
        assert wanted.norm() > 0 and (features[0] - wanted).norm() <= 1e-3 * wanted.norm()
        assert torch.equal(each.encode(X), model.encode(X))
        if len(features) > 1 and features[0].shape == features[1].shape:
            assert not torch.allclose(*map(F.normalize, features[:2]), atol=1e-4)


def lively(network):
    """Norms get statistics that suit the weights, or a random network's features would fade to nothing."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.reset_parameters()
            module.momentum = 1.0
    return network.train()


@pytest.mark.parametrize("family", TRANSFORMERS)
@torch.no_grad()
def test_a_family_of_transformers(tmp_path, family):
    name, config, processor, arguments = TRANSFORMERS[family]
    if not hasattr(hf, name):
        pytest.skip(f"this transformers has no {name}")
    torch.manual_seed(0)
    network = (cls := getattr(hf, name))(cls.config_class(**config))
    processor = getattr(hf, f"{processor}ImageProcessor")(**arguments)
    lively(network)(pixel_values=torch.randn(8, 3, 32, 32))
    network.eval().save_pretrained(tmp_path / "net")
    processor.save_pretrained(tmp_path / "net")
    network.config.mask_ratio = 0.0

    def pooled(pixels):
        output = (network if name.endswith("Model") else network.base_model)(pixel_values=pixels)
        return output.last_hidden_state[:, 0] if family in ("mae", "vit-classifier") else output.pooler_output

    check(tmp_path, processor(PHOTO, return_tensors="pt").pixel_values, pooled)


@pytest.mark.parametrize("name", TIMM)
@torch.no_grad()
def test_a_family_of_timm(tmp_path, name):
    if not timm.is_model(name):
        pytest.skip(f"this timm has no {name}")
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=3, **TIMM[name]).eval()
    timm.models._hub.save_for_hf(network, tmp_path / "net", model_args=TIMM[name], safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    check(
        tmp_path,
        transform(PHOTO)[None],
        lambda pixels: network.forward_head(network.forward_features(pixels), pre_logits=True),
    )
