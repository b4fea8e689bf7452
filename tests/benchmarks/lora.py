"""peft's LoRA on every convolution and linear layer, as a model for contexts.py and for configs."""

import peft
from torch import nn

from crwn_avalanche.models.adapters.base import NetworkModel


class LoRA(NetworkModel):
    """peft makes the adapter's layers and runs them. Each task has weights of its own for them, and a head."""

    default_recipe = NetworkModel.default_recipe.replace(lr=1e-3)

    def __init__(
        self, input_shape, num_classes, *, network: str, rank: int = 4, head_scale: float = 1.0, seed: int = 0
    ):
        super().__init__(input_shape, num_classes, network=network, head_scale=head_scale, seed=seed)
        targets = [layer.name for layer in self._traced if layer.kind == "product"]
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)
        network = peft.inject_adapter_in_model(config, self.backbone.network).requires_grad_(False).eval()
        self.adapter = {name: weight for name, weight in network.named_parameters() if "lora_" in name}

    def make_changes(self):
        return {name.replace(".", "/"): nn.Parameter(w.cpu().clone()) for name, w in self.adapter.items()}

    def changes(self, task):
        return {name: task[name.replace(".", "/")] for name in self.adapter}, ()
