"""A backbone that trains."""

import dataclasses
import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.features.backbones.backbone import Backbone
from crwn_avalanche.features.backbones.base import Network, Pooling


class TrainedBackbone(Backbone):
    """A backbone whose weights and batch statistics train in place, and so bypass the feature store.

    Attributes:
        classifier: The name of the linear layer that gives a module's output. Its input is then the features.
    """

    frozen = False
    classifier: str | None = None

    def use(self, source: Network) -> None:
        self.source, self.network = source, source.module

    def train(self, mode: bool = True) -> "TrainedBackbone":
        nn.Module.train(self, mode)
        return self

    def check_frozen(self) -> None:
        pass

    def forward(self, x: Tensor, preprocessing: Preprocessing | None = None, adapted: bool = True) -> Tensor:
        return self.run(x, preprocessing)

    def measure(self, input_shape: tuple[int, ...], output: str = "pooled") -> None:
        training = self.training
        self.eval()
        try:
            super().measure(input_shape, output)
            if self.source.transform is None and (name := self._last_layer()) is not None:
                self.classifier = name
                self.use(dataclasses.replace(self.source, reader=partial(_read_before, name)))
                super().measure(input_shape, output)
        finally:
            self.train(training)

    def _last_layer(self) -> str | None:
        outputs: dict[str, Any] = {}
        with ExitStack() as hooks:
            for name, layer in self.network.named_modules():
                if type(layer) is nn.Linear:
                    hooks.enter_context(layer.register_forward_hook(partial(_note, outputs, name)))
            (result,) = self._probe()
        return next((name for name, output in outputs.items() if output is result), None)


def _note(outputs: dict[str, Any], name: str, module: nn.Module, arguments: tuple, output: Tensor) -> None:
    outputs[name] = output


def _read_before(name: str, module: nn.Module, x: Tensor, pooling: Pooling) -> list[Tensor]:
    """Run the module, and return the input of one of its layers."""
    by_thread: dict[int, Tensor] = {}
    layer = module.get_submodule(name)
    with layer.register_forward_pre_hook(
        lambda _, given: by_thread.update({threading.get_ident(): given[0]})
    ):
        module(x)
    return [by_thread[threading.get_ident()]]
