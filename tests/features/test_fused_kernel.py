"""The compiled loops against the plain formula, and the cases that they must leave to torch."""

import copy
import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad
from torch.utils.flop_counter import FlopCounterMode

from crwn_avalanche import CRWNError, FlyNet
from crwn_avalanche._utils.seeding import using_threads
from crwn_avalanche.features.encoders import sparse
from crwn_avalanche.features.encoders.compiled import fused, machine_code

SHAPE = (2, 5, 7)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def network(encoder="paper", classes=3, shape=SHAPE):
    model = FlyNet(shape, classes, encoder=encoder, units=101, start="random")
    model.add_task(0)
    return model


def formula(model, x):
    task = model.task(0)
    return task.alpha * (task.v * (x.flatten(1) @ model.projection().T).relu()) @ model.readout.T


def with_gradients(model, logits, **options):
    return [logits, *torch.autograd.grad(logits.square().sum(), model.task_parameters(0), **options)]


@pytest.fixture
def calls(monkeypatch):
    """Has an entry for each use of the kernel."""
    made = []
    monkeypatch.setattr(sparse, "FusedLayer", lambda *given: made.append(1) or fused.FusedLayer(*given))
    return made


@pytest.mark.parametrize("lanes", [16, 32])  # either runs on any processor
@pytest.mark.parametrize(
    ("encoder", "classes", "shape"),
    [("paper", 3, SHAPE), ("paper", 13, (2,)), ("local", 3, SHAPE), ("local", 25, (1, 2))],
)
def test_logits_and_gradients_equal_the_formula(encoder, classes, shape, lanes, calls, monkeypatch):
    monkeypatch.setattr(machine_code, "lanes", lambda: lanes)
    model = network(encoder, classes, shape)
    for count in (1, 32, 67):
        x = noise(count, *shape)
        ours, plain = with_gradients(model, model(x, 0)), with_gradients(model, formula(model, x))
        torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-4)
    assert len(calls) == 3


def test_results_depend_on_neither_the_batch_nor_its_layout_nor_the_threads(monkeypatch):
    model, x = network(), noise(67, *SHAPE)
    whole = with_gradients(model, model(x, 0))
    assert torch.equal(model(x[30:35], 0), whole[0][30:35])
    assert torch.equal(model(x.flatten(1).T.contiguous().T, 0), whole[0])
    monkeypatch.setattr(fused, "_WORK_FOR_A_THREAD", 1)
    with using_threads(2):
        assert all(map(torch.equal, with_gradients(model, model(x, 0)), whole))


@pytest.mark.parametrize(("encoder", "classes"), [("paper", 3), ("local", 13)])
def test_kept_units_give_the_results_of_units_computed_again(encoder, classes, monkeypatch):
    monkeypatch.setattr(machine_code, "has_wide_registers", lambda: False)
    monkeypatch.setattr(fused, "_WORK_FOR_A_THREAD", 1)
    model, x, delta = network(encoder, classes), noise(67, *SHAPE).flatten(1), noise(67, classes)
    context = noise(model.units)
    layer = model.encoder.fused(x, model.readout, context)
    tables = layer.tables(x)
    hidden = layer.room_for_units(tables).fill_(torch.nan)
    with using_threads(2):
        assert torch.equal(layer.logits(tables, context, 67, hidden), layer.logits(tables, context, 67))
        assert torch.equal(layer.gradient(tables, delta, hidden), layer.gradient(tables, delta))
    torch.testing.assert_close(hidden.transpose(1, 2).flatten(0, 1)[:67], (x @ model.projection().T).relu())


def test_a_nan_reaches_the_logits_of_its_example_alone():
    x = noise(4, *SHAPE)
    x[2, 0, 2, 3] = torch.nan
    assert network("local")(x, 0).isnan().any(1).tolist() == [False, False, True, False]


def test_inputs_and_logits_may_be_changed_in_place_before_the_backward_pass():
    model, x = network(), noise(32, *SHAPE)
    expected = with_gradients(model, 2 * formula(model, x))
    logits = model(x, 0).mul_(2)
    x.zero_()
    torch.testing.assert_close(with_gradients(model, logits), expected)


@pytest.mark.parametrize("encoder", ["paper", "local"])
def test_second_and_batched_derivatives_equal_the_formula(encoder):
    model, x, results = network(encoder), noise(9, *SHAPE), []
    v = model.task(0).v
    for logits in (model(x, 0), formula(model, x)):
        first = with_gradients(model, logits, create_graph=True)[-1]
        second = torch.autograd.grad(first.square().sum(), model.task_parameters(0), retain_graph=True)
        results.append([second, torch.autograd.grad(logits, v, noise(2, 9, 3), is_grads_batched=True)])
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_what_the_loops_cannot_do_is_left_to_torch(calls):
    model, x = network(), noise(9, *SHAPE)
    expected, key = formula(model, x), "tasks.0.v"
    v = model.get_parameter(key)

    def logits(v):
        return functional_call(model, {key: v}, (x, 0))

    assert model(x.clone().requires_grad_(), 0).requires_grad
    torch.testing.assert_close(copy.deepcopy(model).double()(x, 0).float(), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x, 0).dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        model(x, 0)
    assert counter.get_total_flops() > 0
    torch.testing.assert_close(grad(lambda v: logits(v).sum())(v), torch.autograd.grad(expected.sum(), v)[0])
    with forward_ad.dual_level():  # the logits are linear in v
        tangent = forward_ad.unpack_dual(logits(forward_ad.make_dual(v.detach(), v.detach()))).tangent
    torch.testing.assert_close(tangent, expected)
    assert network(classes=49)(x, 0).shape == (9, 49)
    assert not calls


@pytest.mark.slow
def test_torch_compile_gets_a_graph_of_its_own_operations(calls):
    model, x = network(), noise(9, *SHAPE)
    compiled = torch.compile(lambda x: model.forward_task(x, model.tasks["0"]), backend="eager")
    torch.testing.assert_close(compiled(x.flatten(1)), formula(model, x))
    assert not calls


def test_a_system_that_forbids_generated_code_gets_torchs(calls, monkeypatch):
    monkeypatch.setattr(machine_code, "can_run", lambda: False)
    model, x = network(), noise(9, *SHAPE)
    torch.testing.assert_close(model(x, 0), formula(model, x))
    assert not calls


def test_a_model_that_has_used_the_loops_can_be_pickled():
    model, x = network("local"), noise(9, *SHAPE)
    with torch.inference_mode():
        logits = model(x, 0)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x, 0), logits)


@pytest.mark.parametrize("column", [-1, 70])
def test_an_index_outside_the_input_is_refused(column):
    model = network()
    model.encoder.index[50, 3] = column
    with pytest.raises(CRWNError, match="outside its 70 inputs"):
        model(noise(2, *SHAPE), 0)
