"""Lightning still has the private members that lit/internals.py sets. Setting a missing one would pass unnoticed."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from trainers import BARE, small_module


def test_the_private_members_exist_and_start_as_we_reset_them():
    trainer, saver = Trainer(**BARE), ModelCheckpoint()
    assert trainer.fit_loop.epoch_loop._batches_that_stepped == 0
    assert trainer._checkpoint_connector._user_managed is False
    assert small_module()._log_hyperparams is True
    assert (saver._last_global_step_saved, saver._last_checkpoint_saved) == (0, "")
