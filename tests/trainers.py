"""What the tests of Lightning share. The models fit ``support.blobs``."""

from lightning.pytorch import Callback

from crwn_avalanche import CRWNModule, FlyNet, Recipe

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
SAVING = {**QUIET, "logger": False}
BARE = {**SAVING, "enable_checkpointing": False}


def small_module(model=None, **recipe):
    """An epoch of ``blobs`` is three or four of its batches."""
    budget = {} if "steps" in recipe else {"epochs": 2}
    return CRWNModule(model or FlyNet(12, 6), recipe=Recipe(**{"batch_size": 16, **budget, **recipe}))


class Steps(Callback):
    """How many steps each fit took."""

    def __init__(self):
        self.taken = []

    def on_train_end(self, trainer, module):
        self.taken.append(trainer.global_step)
