"""What every model promises."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from support import same_state

import crwn_avalanche
from crwn_avalanche import ContinualModel, CRWNError, load, save
from crwn_avalanche.models.base import finish_training, start_training

PUBLIC = [getattr(crwn_avalanche, name) for name in crwn_avalanche.__all__]
MODELS = [
    c for c in PUBLIC if inspect.isclass(c) and issubclass(c, ContinualModel) and c is not ContinualModel
]
VARIANTS = [(cls, {}) for cls in MODELS]
VARIANTS += [(crwn_avalanche.FlyNet, {"encoder": name}) for name in ("local", "pooled", "gaussian")]
VARIANTS += [(crwn_avalanche.PSPNet, {"context": "binary"})]
SHAPE, CLASSES = (2, 9, 8), 3
X = torch.randn(12, *SHAPE, generator=torch.Generator().manual_seed(0))
Y = torch.arange(12) % CLASSES


@pytest.fixture(params=VARIANTS, ids=lambda variant: "-".join([variant[0].__name__, *variant[1].values()]))
def build(request):
    cls, options = request.param
    return lambda seed=0, classes=CLASSES: cls(input_shape=SHAPE, num_classes=classes, seed=seed, **options)


def fit(model, label, steps=3):
    if hasattr(model, "partial_fit"):  # solved in closed form
        model.add_task(label)
        model.partial_fit(X, Y)
    else:
        start_training(model, [label])
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, weight_decay=0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(X, label), Y).backward()
            optimizer.step()
    finish_training(model, [label])
    return model


def trained(build, labels=(7, -2, 3)):
    model = build()
    for label in labels:
        fit(model, label)
    return model.eval()


def test_training_lowers_the_loss(build):
    model = build()
    model.add_task(5)
    before = F.cross_entropy(model(X, 5), Y)
    assert F.cross_entropy(fit(model, 5, steps=20)(X, 5), Y) < before


def test_labels_may_be_any_integers_and_a_batch_may_mix_them(build):
    model = trained(build)
    assert model.task_labels == [7, -2, 3]
    labels = torch.tensor([3, 7, -2, 7] * 3)
    one_by_one = torch.cat([model(X[i : i + 1], int(label)) for i, label in enumerate(labels)])
    assert one_by_one.shape == (12, CLASSES)
    torch.testing.assert_close(model(X, labels), one_by_one, atol=1e-4, rtol=1e-3)


def test_an_unknown_task_changes_nothing(build):
    model = trained(build)
    before = copy.deepcopy(model.state_dict())
    logits = model(X, 99)
    assert same_state(model, before)
    assert torch.equal(logits, torch.zeros(12, CLASSES) if model.needs_task_labels else model(X, 7))


def test_independence_is_claimed_truly(build):
    alone, last = trained(build, [3]), trained(build)
    assert torch.equal(alone(X, 3), last(X, 3)) == alone.independent_tasks


def test_a_returning_task_keeps_what_it_learned(build):
    model = trained(build)
    before = model(X, -2)
    model.add_task(-2)
    assert torch.equal(model(X, -2), before)


def test_the_seed_decides_everything_and_no_global_number_is_drawn(build):
    state = torch.get_rng_state()
    assert same_state(trained(build), trained(build))
    assert not same_state(trained(build), trained(lambda: build(seed=1)))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_state_dict_brings_its_tasks_and_fixed_matrices(build):
    model, other = trained(build), build(seed=1).eval()
    other.load_state_dict(model.state_dict())
    assert all(torch.equal(other(X, label), model(X, label)) for label in model.task_labels)


def test_save_and_load(build, tmp_path):
    model = trained(build)
    save(model, tmp_path)
    loaded = load(tmp_path)
    assert type(loaded) is type(model)
    assert loaded.task_labels == model.task_labels
    assert same_state(loaded, model)
    assert torch.equal(loaded(X, 3), model(X, 3))


def test_bytes_add_up_and_a_removed_task_leaves_none(build):
    model = trained(build)
    model.remove_task(-2)
    whole = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert whole == model.stored_bytes(None) + model.stored_bytes(7) + model.stored_bytes(3)


def test_bf16_is_close_to_full_precision(build):
    model = trained(build)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(X, 3).float()
    assert (rough - model(X, 3)).norm() < 0.1 * model(X, 3).norm()


def test_bad_input_is_named(build):
    with pytest.raises(CRWNError, match="input_shape"):
        trained(build)(torch.zeros(2, 5), 3)
    with pytest.raises(CRWNError, match="num_classes"):
        build(classes=0)
