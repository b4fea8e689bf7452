import pytest
import torch
from avalanche.core import SupervisedPlugin
from support import blobs

import crwn_avalanche as crwn
from crwn_avalanche._utils.devices import wide_device


@pytest.mark.parametrize(("device", "wide"), [("cpu", "cpu"), ("cuda:1", "cuda:1"), ("mps", "cpu")])
def test_float64_stays_on_a_device_that_has_it(device, wide):
    assert wide_device(device) == torch.device(wide)


def test_training_and_backbones_switch_tf32_off_and_on_again(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    seen = []

    class Look(SupervisedPlugin):
        def before_backward(self, strategy, **kwargs):
            seen.append(torch.backends.cudnn.allow_tf32)

    crwn.CRWN(model=crwn.FlyNet(12, 6), train_steps=1, plugins=[Look()], evaluator=None).train(
        blobs().train_stream[0]
    )
    model = crwn.NCM(4, backbone=torch.nn.Identity())
    model.backbone.network.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    model.encode(torch.ones(1, 4))
    assert [seen[0], seen[-1], torch.backends.cudnn.allow_tf32] == [False, False, True]
