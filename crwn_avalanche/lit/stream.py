"""A whole stream under Lightning."""

import warnings
from typing import Any

from lightning.pytorch import Trainer

from crwn_avalanche.errors import CRWNError
from crwn_avalanche.lit.datamodule import StreamDataModule
from crwn_avalanche.lit.module import CRWNModule


def fit_stream(
    module: CRWNModule, datamodule: StreamDataModule, *, start: int = 0, **trainer_args: Any
) -> Trainer:
    """Learn the experiences from position ``start`` on, and return the last ``Trainer``.

    A ``Trainer`` can fit only once, so each task gets a new one, made from ``trainer_args``. Unless those
    set ``max_steps`` or ``max_epochs``, it has the budget of the module's recipe. ``callbacks`` may be a
    function that makes them, so that one such as ``EarlyStopping`` starts afresh on each task.
    """
    last = len(datamodule.benchmark.train_stream) - 1
    if not 0 <= start <= last:
        raise CRWNError(f"start is {start}, but the stream has {last + 1} experiences")
    for position in range(last if datamodule.joint else start, last + 1):
        datamodule.position = position
        arguments = {"devices": 1, "enable_model_summary": False, **trainer_args}
        if not {"max_steps", "max_epochs"} & arguments.keys():
            steps, tasks = module.recipe.steps, max(len(datamodule.task_labels), len(datamodule.experiences))
            arguments["max_steps"] = steps * tasks if steps else -1
            arguments["max_epochs"] = module.recipe.epochs or -1
        if callable(arguments.get("callbacks")):
            arguments["callbacks"] = arguments["callbacks"]()
        trainer = Trainer(**arguments)
        with warnings.catch_warnings():  # both are about choices of ours, which the user cannot change
            warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device`")
            warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
            trainer.fit(module, datamodule=datamodule)
    return trainer
