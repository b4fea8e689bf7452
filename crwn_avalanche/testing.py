"""Checks of the model contract, to run on a method of your own."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.data.tasks import TensorTask
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.networks.shared import SharedNet
from crwn_avalanche.models.phases import finish_training, start_training
from crwn_avalanche.storage.model import load, save

__all__ = ["check_model"]

_LABELS = (7, -2, 3)


def check_model(
    build: Callable[..., ContinualModel], input_shape: Sequence[int] = (2, 9, 8), **arguments: Any
) -> None:
    """Train a model on a few random inputs, and raise an ``AssertionError`` that names any promise it breaks.

    Args:
        build: The model's class. It is called with ``input_shape``, ``num_classes``, ``seed`` and ``arguments``.
        input_shape: The shape of one input.
        **arguments: The model's other arguments.

    Examples:
        >>> check_model(crwn.FlyNet, encoder="local")
    """
    x, y = torch.randn(12, *input_shape, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3

    def trained(labels: Sequence[int] = _LABELS, seed: int = 0, steps: int = 3) -> ContinualModel:
        # A module among the arguments may be trained in place.
        model = build(
            input_shape=tuple(input_shape), num_classes=3, seed=seed, **copy.deepcopy(arguments)
        ).train()
        for label in labels:
            _fit(model, label, x + (label - 5) / 20, y, steps)  # each task has inputs of its own
        return model.eval()

    backbone = arguments.get("backbone", arguments.get("network"))
    if isinstance(untrained := trained([]), ClosedFormModel):
        _check_updates(untrained, backbone)
    if isinstance(untrained, SharedNet) and untrained.needs_boundaries:
        _check_experiences(untrained, trained([]), backbone, x, y)
        return

    random_state, model = torch.get_rng_state(), trained()
    state, logits = copy.deepcopy(model.state_dict()), {label: model(x, label) for label in _LABELS}
    _expect(
        _same(trained(), state) and torch.equal(torch.get_rng_state(), random_state), "the seed decides all"
    )
    _expect(logits[3].shape == (12, 3), "logits have the shape (batch, classes)")
    _expect(model.task_labels == list(_LABELS), "tasks keep their labels and their order")
    if not isinstance(model, ClosedFormModel):
        before, after = (F.cross_entropy(trained([5], steps=steps)(x, 5), y) for steps in (0, 20))
        _expect(bool(after < before), "training lowers the loss")

    mixed = torch.tensor([3, 7, -2, 7] * 3)
    singly = torch.cat([model(x[i : i + 1], int(label)) for i, label in enumerate(mixed)])
    _expect(
        torch.allclose(model(x, mixed), singly, 1e-3, 1e-4), "an input's logits ignore the rest of its batch"
    )
    unknown = torch.zeros(12, 3) if model.needs_task_labels else logits[7]
    _expect(torch.equal(model(x, 99), unknown) and _same(model, state), "an unknown task changes nothing")
    unmoved = torch.equal(trained([3])(x, 3), logits[3]) and torch.equal(trained([7])(x, 7), logits[7])
    _expect(unmoved == model.independent_tasks, "independent_tasks says whether tasks affect each other")
    with torch.autocast("cpu", torch.bfloat16):
        low_precision = model(x, 3).float()
    _expect(
        bool((low_precision - logits[3]).norm() < 0.1 * logits[3].norm()),
        "bfloat16 is close to full precision",
    )

    other = trained([], seed=1)
    other.load_state_dict(state)
    loaded = _reloaded(model, backbone)
    _expect(_same(loaded, state) and loaded.task_labels == list(_LABELS), "save and load keep all tensors")
    model.add_task(-2)
    copies = {"a state_dict brings": other, "a checkpoint brings": loaded, "a returning task keeps": model}
    for what, one in copies.items():
        _expect(
            all(torch.equal(one(x, label), logits[label]) for label in _LABELS),
            f"{what} all that was learned",
        )
    if model.can_forget(-2):
        model.remove_task(-2)
        _expect(_same(model, trained([7, 3]).state_dict()), "a removed task leaves no trace")


def _check_updates(model: ClosedFormModel, backbone: Any) -> None:
    """Check a closed-form model on five classes that are easy to tell apart, and arrive in two updates."""
    draws, y = torch.Generator().manual_seed(0), torch.arange(60) % 5
    x = torch.randn(5, *model.input_shape, generator=draws)[y]
    x += 0.01 * torch.randn(x.shape, generator=draws)
    early = y < 2
    model.partial_fit(x[early], y[early])
    loaded, tensors, state = _reloaded(model, backbone), model.state_dict(), copy.deepcopy(model.state_dict())

    model.partial_fit(x[~early], y[~early])
    _expect(all(torch.equal(tensors[key], state[key]) for key in state), "update changes no tensor in place")
    _expect(model.scores(model.encode(x)).shape == (60, 5), "the scores grow with the classes")
    _expect(torch.equal(model(x).argmax(1), y), "new classes are learned, and earlier ones are kept")
    loaded.partial_fit(x[~early], y[~early])
    _expect(torch.equal(loaded(x), model(x)), "a stored model goes on learning as the original does")


def _check_experiences(model: SharedNet, twin: Any, backbone: Any, x: torch.Tensor, y: torch.Tensor) -> None:
    """Check a method that is told of experiences, on one with two classes and one with a third."""

    def learn(one: SharedNet, rows: torch.Tensor) -> None:
        data = ExperienceData.of(TensorTask(x[rows], y[rows]), one.device)
        one.enter_experience(data)
        _fit(one.train(), 0, x[rows], y[rows], 3)
        one.leave_experience(data)
        one.eval()

    random_state = torch.get_rng_state()
    for one in (model, twin):
        learn(one, y < 2)
    _expect(
        _same(twin, model.state_dict()) and torch.equal(torch.get_rng_state(), random_state),
        "the seed decides all",
    )
    loaded = _reloaded(model, backbone)
    _expect(torch.equal(loaded(x), model(x)), "a checkpoint brings all that was learned")
    for one in (model, loaded):
        learn(one, y == 2)
    _expect(model(x).shape == (12, 3), "logits have the shape (batch, classes)")
    _expect(torch.equal(loaded(x), model(x)), "a stored model goes on learning as the original does")
    singly = torch.cat([model(each) for each in x.split(1)])
    _expect(torch.allclose(model(x), singly, 1e-3, 1e-4), "an input's logits ignore the rest of its batch")


def _reloaded(model: ContinualModel, backbone: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        return load(folder, backbone=copy.deepcopy(backbone))


def _fit(model: ContinualModel, label: int, x: torch.Tensor, y: torch.Tensor, steps: int) -> None:
    model.add_task(label)
    if not isinstance(model, ClosedFormModel):
        start_training(model, [label])
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, weight_decay=0.1)
        with seeded(0):  # as a strategy seeds dropout
            for _ in range(steps):
                optimizer.zero_grad()
                F.cross_entropy(model(x, label), y).backward()
                optimizer.step()
    elif steps:
        model.partial_fit(x, y)
    finish_training(model, [label])


def _same(model: ContinualModel, state: dict[str, torch.Tensor]) -> bool:
    own = model.state_dict()
    return own.keys() == state.keys() and all(torch.equal(own[key], state[key]) for key in own)


def _expect(holds: bool, promise: str) -> None:
    if not holds:
        raise AssertionError(f"the model breaks this promise: {promise}")
