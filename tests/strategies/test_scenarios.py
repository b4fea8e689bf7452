"""One scenario binds every method alike."""

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from support import adopted, blobs, evaluator, learn, same_state
from torch.utils.data import TensorDataset

import crwn_avalanche as crwn
from crwn_avalanche import CRWN, GSH, MLP, CRWNError, DatasetTasks, FlyNet, Recipe
from crwn_avalanche.models.recipe import RULED_OUT

RECIPE = Recipe(optimizer="adam", lr=0.02, steps=25, batch_size=16)
X = torch.randn(120, 12, generator=torch.Generator().manual_seed(0))
BARE = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}


def opposed(**options):
    """Two tasks that give the same inputs opposite labels."""
    y = (X[:, 0] > 0).long()
    return DatasetTasks({"up": (X, y), "down": (X, 1 - y)}, **options)


def strategy(model=None, **options):
    return CRWN(model=model or MLP(12, 6, width=16), recipe=RECIPE, evaluator=evaluator(), **options)


def everything(task):
    return task.inputs(torch.arange(len(task))), task.targets


@pytest.mark.parametrize("make", [lambda: adopted("Naive", RECIPE), lambda: strategy(FlyNet(12, 6))])
def test_labelled_tasks_with_their_own_classes_choose_among_those(make):
    learner, benchmark = make(), blobs()
    scores = learn(learner, benchmark)["accuracy_matrix"][-1]
    assert learner.scenario == "task"
    for label, task in enumerate(benchmark.data.test):
        x, y = everything(task)
        raw = learner.model.forward_task(x, learner.model.task(label))[:, 2 * label : 2 * label + 2]
        assert scores[label] == pytest.approx(float((raw.argmax(1) == y % 2).double().mean()))
        assert (learner.model(x, label) == RULED_OUT).sum() == 4 * len(x)


@pytest.mark.parametrize("loss", ["cross_entropy", "square"])
def test_the_loss_leaves_other_tasks_outputs_alone(loss):
    learner = CRWN(model=MLP(12, 6, width=16), recipe=RECIPE.replace(loss=loss), evaluator=evaluator())
    before = learner.model.weights.layer2.detach().clone()
    assert learner.train(blobs().train_stream[1])["loss/train"] < 1
    assert (learner.model.weights.layer2 != before).any(1).tolist() == [
        False,
        False,
        True,
        True,
        False,
        False,
    ]


def test_a_shared_network_gets_a_head_for_each_task_where_they_share_classes(tmp_path):
    plain, headed = (adopted("Replay", RECIPE, MLP(12, 2, width=16), mem_size=60) for _ in range(2))
    headed._asked_scenario = "task"
    assert learn(plain, opposed())["mean_accuracy"] < 0.7 and plain.scenario == "domain"
    assert learn(headed, opposed())["mean_accuracy"] > 0.85
    headed.save(tmp_path)
    assert torch.equal(crwn.load(tmp_path)(X, 1), headed.model(X, 1))


def test_the_class_scenario_chooses_among_the_classes_seen():
    learner, benchmark = strategy(scenario="class"), blobs(return_task_id=False)
    learner.train(benchmark.train_stream[0])
    with torch.no_grad():
        learner.model.weights.layer2[5] = 100  # a class that has yet to come would win every input
    assert learner.eval(benchmark.test_stream[0])["accuracy/task_000"] > 0.9


def test_a_router_learns_a_task_for_each_experience_in_the_class_scenario():
    learner = strategy(FlyNet(12, 6), scenario="class", router=True)
    assert learn(learner, blobs(return_task_id=False))["final_accuracy"] > 0.8
    assert learner.model.catalog[2].classes == [4, 5]


@pytest.mark.parametrize(
    ("model", "options", "benchmark", "reason"),
    [
        (FlyNet, {"scenario": "class"}, blobs, "withholds the task label, which FlyNet needs"),
        (FlyNet, {"scenario": "task", "router": True}, blobs, "no task to infer"),
        (MLP, {"scenario": "task"}, lambda: blobs(return_task_id=False), "no task labels"),
        (MLP, {"scenario": "class"}, opposed, "same classes"),
        (MLP, {"scenario": "domain"}, blobs, "no two tasks share an output"),
        (GSH, {"scenario": "task"}, opposed, "cannot have a head"),
    ],
)
def test_a_pairing_without_sense_is_refused(model, options, benchmark, reason):
    learner = strategy(model(12, 6), **options)
    with pytest.raises(CRWNError, match=reason):
        learner.train(benchmark().train_stream[0])
    assert not learner.model.tasks


def test_a_run_that_began_without_a_scenario_goes_on_without(tmp_path):
    first, second = strategy(), strategy()
    learn(first, blobs(), stop=1)
    del first.model.metadata["scenario"], first.model.metadata["protocol"]  # as format 1 stored it
    first.save(tmp_path)
    second.resume(tmp_path)
    assert learn(second, blobs(), 1)["mean_accuracy"] < learn(strategy(), blobs())["mean_accuracy"] - 0.1
    assert second.scenario == "class" and second.model(X, 0).min() > RULED_OUT


def test_it_binds_avalanches_benchmarks_too():
    data = TensorDataset(*map(torch.cat, zip(*map(everything, blobs().data.train), strict=True)))
    learner = adopted("Naive", RECIPE)
    assert learn(learner, nc_benchmark(data, data, 3, True, shuffle=False))["mean_accuracy"] > 0.7
    assert (learner.scenario, learner.model.catalog[1].classes) == ("task", [2, 3])


def test_lightning_follows_the_same_rule():
    learner, module = strategy(), crwn.CRWNModule(MLP(12, 6, width=16), recipe=RECIPE)
    expected = learn(learner, blobs())["mean_accuracy"]
    trainer = crwn.fit_stream(module, data := crwn.StreamDataModule(blobs()), **BARE)
    assert same_state(module.model, learner.model)
    assert trainer.test(module, data, verbose=False)[0]["test/accuracy/mean"] == pytest.approx(expected)


def test_joint_training_has_the_steps_of_all_experiences_even_under_one_label():
    joint = crwn.MTL(model=MLP(12, 6, width=8), joint=True, train_steps=4, evaluator=None)
    joint.train(blobs(return_task_id=False).train_stream)
    assert joint.clock.train_iterations == 12


def test_pooled_accuracies_weigh_every_example_alike():
    y = torch.arange(120) % 2
    learner = strategy(MLP(12, 4, width=8))
    benchmark = DatasetTasks({"big": (X, y), "small": (X[:20] + 1, y[:20] + 2)}, return_task_id=False)
    result = learn(learner, benchmark)
    (first, _), (big, small) = result["accuracy_matrix"]
    assert big != small and result["final_accuracy"] == pytest.approx((24 * big + 4 * small) / 28)
    assert result["average_incremental_accuracy"] == pytest.approx((first + result["final_accuracy"]) / 2)


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_a_ruled_out_class_loses_even_against_huge_distances(scenario):
    learner = crwn.ClosedForm(model=crwn.SLDA(12, 6), evaluator=evaluator())
    learner.train(blobs(scenario=scenario).train_stream[1])
    far = learner.model.catalog.among_seen(learner.model(1000 * X, 1))
    assert far.max() < RULED_OUT and set(far.argmax(1).tolist()) == {2, 3}


def test_a_network_that_has_learned_without_heads_cannot_get_them():
    first = strategy(MLP(12, 2, width=8))
    first.train(opposed().train_stream[0])
    with pytest.raises(CRWNError, match="has learned without a head"):
        strategy(first.model, scenario="task").train(opposed().train_stream[1])
