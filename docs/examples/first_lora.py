"""A method of one's own: LoRA on the first task, and a prototype for each class."""

from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import nn

from crwn_avalanche import Recipe, SharedNet


class FirstLoRA(SharedNet):
    trains_backbone = False
    default_recipe = Recipe(optimizer="adam", lr=0.003, schedule="cosine", epochs=1, batch_size=24)

    def __init__(self, input_shape, num_classes, *, rank: int = 8, **options):
        super().__init__(input_shape, num_classes, **options)
        layers = self.backbone.network.named_modules()
        self.names = [
            name for name, _ in layers if name.endswith(("query", "value", "q_proj", "v_proj", "qkv"))
        ]
        self.down, self.up = nn.ParameterList(), nn.ParameterList()
        for name in self.names:
            outputs, inputs = self.backbone.network.get_submodule(name).weight.shape
            self.down.append(torch.randn(rank, inputs, generator=self.generator(name)) / inputs**0.5)
            self.up.append(torch.zeros(outputs, rank))
        self.register_buffer("prototypes", torch.zeros(num_classes, self.in_features))

    def embed(self, x):
        with ExitStack() as hooks:
            for name, down, up in zip(self.names, self.down, self.up, strict=True):

                def add(layer, inputs, output, down=down, up=up):
                    return output + inputs[0] @ down.T @ up.T

                hooks.enter_context(self.backbone.network.get_submodule(name).register_forward_hook(add))
            return super().embed(x)  # which preprocesses the images as the network wants them

    def shared_parameters(self):
        """After the first experience nothing trains, and no steps are taken."""
        return super().shared_parameters() if self.experience == 0 else []

    def begin_experience(self, data):
        if self.experience == 0:
            self.head.weight[data.classes] = F.normalize(self.class_means(data))

    def logits(self, x):
        weights = self.head.weight if self.training else self.prototypes
        logits = 16 * F.normalize(self.embed(x)) @ F.normalize(weights).T
        return self.among_current(logits) if self.training else logits

    def end_experience(self, data):
        self.prototypes[data.classes] = self.class_means(data)
