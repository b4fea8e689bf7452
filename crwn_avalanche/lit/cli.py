"""Lightning's command line, with a ``fit`` that learns a whole stream."""

import copy
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningCLI

from crwn_avalanche.lit.datamodule import StreamDataModule
from crwn_avalanche.lit.module import CRWNModule
from crwn_avalanche.lit.stream import fit_stream


class StreamCLI(LightningCLI):
    """A ``LightningCLI`` whose ``fit`` is ``fit_stream``, from the data's ``position`` on.

    ``python -m crwn_avalanche.lit`` runs it.

    Args:
        model_class: ``CRWNModule``, or a subclass.
        datamodule_class: ``StreamDataModule``, or a subclass.
        **options: ``LightningCLI``'s other arguments, such as ``args`` or ``trainer_defaults``.
    """

    def __init__(
        self, model_class: Any = CRWNModule, datamodule_class: Any = StreamDataModule, **options: Any
    ) -> None:
        defaults = {"devices": 1, "enable_model_summary": False, **(options.get("trainer_defaults") or {})}
        # An optimiser of the command line's would be made once, before any task has its parameters.
        options = {"auto_configure_optimizers": False, **options, "trainer_defaults": defaults}
        super().__init__(model_class, datamodule_class, **options)

    def instantiate_trainer(self, **arguments: Any) -> Trainer:
        self._arguments = {
            **self.config_init.get(str(self.subcommand), self.config_init)["trainer"],
            **arguments,
        }
        arguments["strategy"] = copy.deepcopy(self._arguments["strategy"])
        return super().instantiate_trainer(**arguments)

    def fit(self, model: CRWNModule, datamodule: StreamDataModule, **options: Any) -> None:
        # The first Trainer has gathered the callbacks, that for `max_time` among them.
        first: Any = self.trainer
        arguments = {**self._arguments, "callbacks": first.callbacks, "max_time": None}
        if arguments["max_steps"] == -1 and arguments["max_epochs"] is None:
            del arguments["max_steps"], arguments["max_epochs"]
        self.trainer = fit_stream(
            model, datamodule, start=datamodule.position, ckpt_path=options["ckpt_path"], **arguments
        )
