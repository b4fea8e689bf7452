"""Tiny networks: modules, and pretrained ones in folders as their libraries write them."""

import pytest
import torch
from torch import nn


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


def convolutional(channels=3):
    """Two blocks with batch statistics that are not the identity, and 6 features for images of any size."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = nn.Sequential(
            *(nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout()),
            *(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        )
        for norm in (network[1], network[5]):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.data += 0.3 * torch.rand_like(tensor)
    return network


class _Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), _Attention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class _Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, 2)
        return self.proj((q @ k.mT / q.shape[2] ** 0.5).softmax(2) @ v)


class Transformer(nn.Module):
    """Two blocks with timm's names, on patches of 4 × 4 pixels. Its features are the mean token."""

    def __init__(self, channels=3, width=12):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.patches = nn.Conv2d(channels, width, 4, 4)
            self.blocks = nn.Sequential(_Block(width), _Block(width))

    def tokens(self, x):
        return self.patches(x).flatten(2).mT

    def forward(self, x):
        return self.blocks(self.tokens(x)).mean(1)


def photographs(classes=12, each=10, glare=0.0, seed=0):
    """Images of 8 × 8 pixels: a pattern for each class, some noise, and a random brightness that hides the pattern."""
    y, draws = torch.arange(classes * each) % classes, torch.Generator().manual_seed(seed)
    patterns = torch.rand(classes, 3, 4, 4, generator=torch.Generator().manual_seed(99)).repeat(1, 1, 2, 2)
    x = patterns[y] + 0.1 * torch.rand(len(y), 3, 8, 8, generator=draws)
    return (x + glare * torch.rand(len(y), 1, 1, 1, generator=draws)) / (1.1 + glare), y


def with_tasks(model, labels=(0, 1)):
    """Tasks that differ from each other and from their start, as if they had been trained."""
    for label in labels:
        model.add_task(label)
        for parameter in model.task(label).parameters():
            draws = model.generator("trained", label)
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=draws)
    return model.eval()


def styles(**options):
    """Three tasks of 8 × 8 images that differ in their colours, with three classes that differ in their stripes."""
    from crwn_avalanche import DatasetTasks

    draws, y = torch.Generator().manual_seed(0), torch.arange(30) % 3
    stripes = torch.stack([torch.arange(64) % 2, torch.arange(64) // 8 % 2, torch.zeros(64)]).view(3, 1, 8, 8)
    tasks = {}
    for name, tint in zip(("red", "green", "blue"), torch.eye(3), strict=True):
        x = 0.4 * stripes[y] + 0.5 * tint[:, None, None] + 0.1 * torch.rand(30, 3, 8, 8, generator=draws)
        tasks[name] = x, y
    return DatasetTasks(tasks, **options)
