"""Prediction without task labels."""

import copy

import pytest
import torch
from avalanche.benchmarks.classic import PermutedMNIST, RotatedMNIST
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training.plugins import EarlyStoppingPlugin
from support import evaluator, same_state

from crwn_avalanche import CRWN, CRWNError, DatasetTasks, FlyNet, RotationMNIST, Router, load
from crwn_avalanche.models.routing.density import fit_density, log_likelihood


def strategy_for(router=True, **options):
    model = FlyNet(encoder="local", expansion=2)
    return CRWN(model=model, router=router, train_steps=40, evaluator=evaluator(), **options)


def accuracy(strategy, benchmark):
    strategy.eval(benchmark.test_stream)
    return strategy.evaluator.metrics[0].result()["mean_accuracy"]


def digits(benchmark, task):
    return benchmark.data.test[task].inputs(torch.arange(200))


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def benchmark():
    return RotationMNIST(angles=[0, 60, 120], sample=True)


@pytest.fixture(scope="module")
def trained(benchmark):
    strategy = strategy_for()
    strategy.train(benchmark.train_stream)
    return strategy


def test_the_density_is_probabilistic_pca():
    x = noise(3000, 6) * torch.tensor([5, 3, 1, 1, 0.8, 1.2]) + 100
    y = torch.arange(3000) % 3 // 2
    x[y == 1] += 4
    parts = []
    for label in (0, 1):
        own = x[y == label].double()
        values, vectors = torch.linalg.eigh(own.T.cov(correction=0))
        values[:4] = values[:4].mean()
        normal = torch.distributions.MultivariateNormal(own.mean(0), vectors * values @ vectors.T)
        parts.append(normal.log_prob(x.double()) + (y == label).double().mean().log())
    density = fit_density(zip(x.split(700), y.split(700), strict=True), components=2, rejected=0.01)
    assert (log_likelihood(density, x) - torch.stack(parts).logsumexp(0)).abs().mean() < 0.05


@pytest.mark.slow
def test_it_is_nearly_as_good_as_the_label(trained, benchmark):
    told = strategy_for(router=False)
    told.train(benchmark.train_stream)
    assert all(torch.equal(told.model.task_vector(t), trained.model.task_vector(t)) for t in range(3))
    assert accuracy(trained, benchmark) > accuracy(told, benchmark) - 0.03 > 0.8
    router_bytes = sum(tensor.nbytes for tensor in trained.model.router.task(0).buffers())
    assert trained.model.stored_bytes(0) - told.model.stored_bytes(0) == router_bytes < 41_000


class Scramble(SupervisedPlugin):
    def before_eval_forward(self, strategy, **kwargs):
        strategy.mbatch[-1] = torch.randint_like(strategy.mbatch[-1], 3)


@pytest.mark.slow
def test_scrambled_task_labels_change_nothing(trained, benchmark):
    scrambled = strategy_for(plugins=[Scramble()])
    scrambled.train(benchmark.train_stream)
    assert accuracy(scrambled, benchmark) == accuracy(trained, benchmark)
    scrambled.model.router = None  # and the scrambling is real: it ruins a model that reads the labels
    assert accuracy(scrambled, benchmark) < 0.6


def test_an_image_gets_the_same_answer_in_any_company(trained, benchmark):
    model, x = trained.model, torch.cat([digits(benchmark, task)[:5] for task in range(3)])
    torch.testing.assert_close(model(x), torch.cat([model(image[None]) for image in x]), atol=1e-3, rtol=0)
    assert model.router.route(model, x[7]).tasks.tolist() == [model.router.route(model, x).tasks[7]]
    assert model(x[:0]).shape == (0, 10) and not len(model.router.route(model, x[:0]).tasks)


def test_it_names_the_task_and_knows_when_it_is_sure(trained, benchmark):
    model, x = trained.model, digits(benchmark, 1)
    alone, together = model.router.route(model, x), model.router.route(model, x[:16], same_task=True)
    right = alone.tasks == 1
    assert right.float().mean() > 0.9 and alone.confidence[right].mean() > alone.confidence[~right].mean()
    assert together.tasks.tolist() == [1] * 16 and together.confidence.min() > 0.999
    assert alone.unknown.float().mean() < 0.05 and not together.unknown.any()


@pytest.mark.parametrize(
    "spoil",
    [torch.neg, torch.zeros_like, lambda x: noise(*x.shape), lambda x: x * 255, lambda x: x * torch.nan],
)
def test_strangers_are_flagged(trained, benchmark, spoil):
    model, x = trained.model, spoil(digits(benchmark, 0))
    assert model.router.route(model, x).unknown.all()
    assert model.router.route(model, x, same_task=True).unknown.all()


def test_it_resumes_and_loads(trained, benchmark, tmp_path):
    first, second = strategy_for(), strategy_for()
    first.train(benchmark.train_stream[:1])
    first.save(tmp_path)
    second.train(benchmark.train_stream[second.resume(tmp_path) :])
    second.save(tmp_path)
    assert same_state(second.model, trained.model)
    assert torch.equal(load(tmp_path)(digits(benchmark, 2)), trained.model(digits(benchmark, 2)))


def test_a_returning_task_follows_its_latest_data(trained, benchmark):
    model, x = copy.deepcopy(trained.model), digits(benchmark, 0)
    model.router.fit_task(model, 0, [(-x, benchmark.data.test[0].targets[:200])])
    assert (model.router.route(model, -x).tasks == 0).all()
    assert same_state(model.task_state(1), trained.model.task_state(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [PermutedMNIST, lambda n, **k: RotatedMNIST(n, rotations_list=[0, 90], **k)]
)
def test_avalanches_streams_work_as_they_come(build, tiny_root):
    benchmark = build(2, seed=0, dataset_root=tiny_root)
    strategy = CRWN(
        model=FlyNet(encoder="gaussian"), router=True, train_epochs=2, train_mb_size=64, evaluator=evaluator()
    )
    strategy.train(benchmark.train_stream)
    assert strategy.model.task_labels == [0, 1] and accuracy(strategy, benchmark) > 0.65


@pytest.mark.parametrize("shape", [(3,), (500,), (3, 33, 20), (300, 2, 2), (2, 3, 4, 5)])
@pytest.mark.parametrize("count", [1, 60])
def test_any_shape_and_few_examples(shape, count):
    model, router, x = FlyNet(shape, units=8), Router(), noise(count, *shape)
    for label in (-4, 9):
        router.fit_task(model, label, [(x + label, torch.arange(count) % 2)])
    assert router.route(model, torch.cat([x + 9, x - 4])).tasks.tolist() == [9] * count + [-4] * count


def test_bad_input_is_named():
    model, router, x = FlyNet(4), Router(), noise(5, 4)
    with pytest.raises(CRWNError, match="no task yet"):
        router.route(model, x)
    with pytest.raises(CRWNError, match="without examples"):
        router.fit_task(model, 0, [])
    with pytest.raises(CRWNError, match="NaN"):
        router.fit_task(model, 0, [(x * torch.nan, torch.zeros(5).long())])
    with pytest.raises(CRWNError, match="temperature"):
        Router(temperature=0)
    assert not router.tasks and not router(model, x).any()


@pytest.mark.slow
def test_early_stopping_sees_the_task_in_training():
    benchmark = RotationMNIST(angles=[0, 90], sample=True, validation_size=0.1)
    strategy = strategy_for(plugins=[EarlyStoppingPlugin(1, "valid_stream", "Top1_Acc_Exp")], eval_every=1)
    strategy.evaluator.metrics.extend(accuracy_metrics(experience=True))
    strategy.train_epochs = 2
    for train, valid in zip(benchmark.train_stream, benchmark.valid_stream, strict=True):
        strategy.train(train, eval_streams=[valid])
    assert accuracy(strategy, benchmark) > 0.8
    assert (
        strategy.evaluator.get_all_metrics()["Top1_Acc_Exp/eval_phase/valid_stream/Task001/Exp001"][1][-1]
        > 0.8
    )


def test_tasks_that_it_numbers_keep_their_names():
    x, y = noise(20, 4), torch.arange(20) % 2
    benchmark = DatasetTasks({"near": (x, y), "far": (x + 9, y)}, return_task_id=False)
    strategy = CRWN(model=FlyNet(4, 2), router=Router(size=2), train_steps=1, evaluator=None)
    strategy.train(benchmark.train_stream)
    assert strategy.model.metadata["task_names"] == {"0": "near", "1": "far"}
    assert strategy.model.router.size == 2


def test_a_loaded_router_lies_where_the_model_does(trained):
    model = FlyNet(encoder="local", expansion=2).to("meta")
    model.router = Router()
    with pytest.warns(UserWarning, match="meta"):
        model.load_state_dict(trained.model.state_dict())
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"meta"}
