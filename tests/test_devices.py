import pytest
import torch

from crwn_avalanche._utils.devices import wide_device


@pytest.mark.parametrize(("device", "wide"), [("cpu", "cpu"), ("cuda:1", "cuda:1"), ("mps", "cpu")])
def test_float64_stays_on_a_device_that_has_it(device, wide):
    assert wide_device(device) == torch.device(wide)
