"""Tiny pretrained networks in folders, as their libraries write them."""

import pytest
import torch


def transformers_folder(folder, kind="dinov2"):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "patch_size": 4,
        "image_size": 16,
    }
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        if kind == "dinov2":
            network = transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
            processor = transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size=16, resample=3)
        elif kind == "vit":
            network = transformers.ViTForImageClassification(
                transformers.ViTConfig(**sizes, intermediate_size=8)
            )
            processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
        else:
            config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
            network = transformers.ResNetModel(config)
            processor = transformers.ConvNextImageProcessor(
                size={"shortest_edge": 16}, crop_pct=0.8, resample=3
            )
    network.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return network, processor


def timm_folder(folder, name="test_resnet"):
    timm = pytest.importorskip("timm")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = timm.create_model(name).eval()
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    return network
