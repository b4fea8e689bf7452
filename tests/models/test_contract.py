"""What every model promises."""

import pytest
import torch
from networks import Transformer, convolutional
from torch import nn

from crwn_avalanche import (
    CRWN,
    ContinualModel,
    CRWNError,
    CRWNModule,
    FlyNet,
    PSPNet,
    Recipe,
    RotationMNIST,
    StreamDataModule,
    fit_stream,
)
from crwn_avalanche._utils.registry import registered
from crwn_avalanche.testing import check_model

NEEDED = {
    "RanPAC": {"units": 300},
    **{name: {"network": convolutional(2)} for name in ("ModulatedNet", "NetworkBaseline")},
    **{name: {"backbone": Transformer(2)} for name in ("APER", "SharedNet", "SLCA", "EASE", "CODAPrompt")},
}
VARIANTS = [(cls, NEEDED.get(name, {})) for name, cls in registered("model").items()]
VARIANTS += [(FlyNet, {"encoder": name}) for name in ("local", "pooled", "gaussian")]
VARIANTS += [(PSPNet, {"context": "binary"})]
each_model = pytest.mark.parametrize(
    ("cls", "options"),
    VARIANTS,
    ids=[
        "-".join([cls.__name__, *(str(v) for k, v in more.items() if k not in ("network", "backbone"))])
        for cls, more in VARIANTS
    ],
)


@each_model
def test_the_contract_holds(cls, options):
    check_model(cls, **options)


@each_model
def test_bad_input_is_named(cls, options):
    with pytest.raises(CRWNError, match="input_shape"):
        cls(input_shape=(2, 9, 8), num_classes=3, **options)(torch.zeros(2, 5), 3)
    with pytest.raises(CRWNError, match="num_classes"):
        cls(input_shape=(2, 9, 8), num_classes=0, **options)


class Gated(ContinualModel):
    """Gains on a frozen network with batch statistics and dropout."""

    def __init__(self, input_shape=(1, 28, 28), num_classes=10, *, fault=None, seed=0):
        super().__init__(input_shape, num_classes, seed=seed)
        self.fault = fault
        with torch.random.fork_rng([], enabled=fault != "draws"):
            torch.manual_seed(seed) if fault != "draws" else None
            self.net = nn.Sequential(nn.Linear(self.in_features, 32), nn.BatchNorm1d(32), nn.Dropout())
        self.net.requires_grad_(fault == "shares")
        self.plain = nn.BatchNorm1d(32, affine=False)
        self.register_buffer("readout", torch.randn(32, num_classes, generator=self.generator("readout")))

    def make_task(self, generator):
        return nn.ParameterDict({"v": torch.ones(32), "fixed": nn.Parameter(torch.ones(()), False)})

    def forward_task(self, features, task):
        hidden = self.plain(self.net[:2](features) if self.fault == "shares" else self.net(features))
        hidden = hidden - hidden.mean(0) if self.fault == "mixes" else hidden
        return (hidden * task["v"] * task["fixed"]) @ self.readout


def test_a_sound_model_of_a_users_passes():
    check_model(Gated)


@pytest.mark.parametrize(
    ("fault", "promise"),
    [("draws", "the seed"), ("shares", "independent_tasks"), ("mixes", "rest of its batch")],
)
def test_the_checks_find_a_broken_promise(fault, promise):
    with pytest.raises(AssertionError, match=promise):
        check_model(Gated, fault=fault)


@pytest.mark.parametrize("framework", ["avalanche", "lightning"])
def test_what_a_model_freezes_stays_frozen(tiny_root, framework):
    model, benchmark = Gated(), RotationMNIST(2, dataset_root=tiny_root)
    shared = {key: tensor.clone() for key, tensor in model.task_state(None).items()}
    if framework == "avalanche":
        strategy = CRWN(model=model, train_steps=6, eval_every=1, evaluator=None)
        strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream[:1]])
    else:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        fit_stream(CRWNModule(model, recipe=Recipe(steps=3)), StreamDataModule(benchmark), **quiet)
    assert all(torch.equal(tensor, model.state_dict()[key]) for key, tensor in shared.items())
    for task in model.tasks.values():
        assert task["fixed"] == 1 and (task["v"] != 1).any() and task["v"].requires_grad
