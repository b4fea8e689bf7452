"""A class is known by its name, whatever number a benchmark gives it."""

import pytest
import torch
from support import evaluator

import crwn_avalanche as crwn
from crwn_avalanche import MLP, CRWNError

NAMES = ["m", "n", "a", "é"]
Y = torch.arange(160) % 4
X = 3 * torch.eye(4, 12)[Y] + 0.3 * torch.randn(160, 12, generator=torch.Generator().manual_seed(0))


def benchmark(*groups, **options):
    rows = [torch.isin(Y, torch.tensor(group)) for group in groups]
    tasks = {
        str(group): (X[some], [NAMES[c] for c in Y[some]]) for group, some in zip(groups, rows, strict=True)
    }
    return crwn.DatasetTasks(tasks, **options)


def names_given(model, rows=slice(None), label=None):
    return [model.catalog.class_names(label)[output] for output in model(X[rows], label).argmax(1)]


@pytest.mark.parametrize("outputs", [2, 4])
def test_new_classes_that_sort_first_do_not_rename_the_old(outputs):
    model = crwn.ClosedFormNet(12, outputs, encoder="gaussian", units=60, ridge=0.1)
    crwn.ClosedForm(model=model, evaluator=None).train(benchmark((0, 1), return_task_id=False).train_stream)
    later = benchmark((0, 1), (2, 3), return_task_id=False)
    strategy = crwn.ClosedForm(model=model, evaluator=evaluator())
    strategy.train(later.train_stream[1])
    assert later.class_names[0] == "a" and model.catalog.common_names == NAMES
    assert names_given(model) == [NAMES[c] for c in Y]
    assert strategy.eval(later.test_stream)["accuracy/task_000"] == 1


def test_an_old_task_is_tested_under_its_own_names():
    strategy = crwn.CRWN(model=crwn.FlyNet(12, 4), train_steps=30, evaluator=evaluator())
    strategy.train(benchmark((0, 1)).train_stream)
    strategy.train((later := benchmark((0, 1), (2, 3))).train_stream[1])
    scores = strategy.eval(later.test_stream)
    assert scores["accuracy/task_000"] == scores["accuracy/task_001"] == 1
    assert names_given(strategy.model, Y < 2, 0) == [NAMES[c] for c in Y[Y < 2]]


def test_a_model_without_a_free_output_says_so_and_stays_as_it_was():
    strategy = crwn.CRWN(model=MLP(12, 2, width=8), train_steps=2, evaluator=None)
    strategy.train(benchmark((0, 1)).train_stream)
    with pytest.raises(CRWNError, match="'a' is new, but all 2 outputs"):
        strategy.train(benchmark((1, 2)).train_stream)
    assert strategy.model.catalog.common_names == ["m", "n"]
    with pytest.raises(CRWNError, match="is new, but all 2 outputs"):
        strategy.train(benchmark((2, 3)).train_stream)
