"""``remove_task`` leaves a model that never saw the task, or refuses."""

import copy

import pytest
import torch
from support import same_state

import crwn_avalanche as crwn
from crwn_avalanche.models.phases import finish_training, start_training

X, Y = torch.randn(3, 12, 8, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3


def trained(cls, labels):
    model = cls(8, 3)
    for label in labels:
        model.add_task(label)
        if cls is crwn.NCM:
            model.partial_fit(X[label], Y)
            continue
        start_training(model, [label])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.nn.functional.cross_entropy(model(X[label], label), Y).backward()
        optimizer.step()
        optimizer.zero_grad()
        finish_training(model, [label])
    return model


@pytest.mark.parametrize(("cls", "label"), [(crwn.MTLNet, 0), (crwn.TGSH, 0), (crwn.BatchEnsembleNet, 1)])
def test_the_model_then_equals_one_that_never_saw_the_task(cls, label):
    model = trained(cls, [0, 1, 2])
    model.remove_task(label)
    assert same_state(model, trained(cls, sorted({0, 1, 2} - {label})))


@pytest.mark.parametrize("cls", [crwn.MLP, crwn.PSPNet, crwn.GSH, crwn.NCM, crwn.BatchEnsembleNet])
def test_a_task_that_shared_weights_hold_is_refused(cls):
    model = trained(cls, [0, 1])
    before = copy.deepcopy(model)
    with pytest.raises(crwn.NotApplicable, match="cannot forget task 0"):
        model.remove_task(0)
    assert model.task_labels == [0, 1] and same_state(model, before)
