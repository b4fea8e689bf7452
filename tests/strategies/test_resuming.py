import errno
import json
import os
import threading

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics
from avalanche.training.plugins import (
    EarlyStoppingPlugin,
    EWCPlugin,
    LRSchedulerPlugin,
    LwFPlugin,
    ReplayPlugin,
)
from hypothesis import given
from hypothesis import strategies as st
from support import blobs, evaluator, learn, same_state

from crwn_avalanche import CRWN, MLP, CRWNError, FlyNet, PSPNet, Recipe, RotationMNIST, SupSupNet, load
from crwn_avalanche.avalanche.saved_datasets import tensors_to_dataset
from crwn_avalanche.storage.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("error:This state")


@pytest.fixture(scope="module")
def benchmark(few_root):
    return RotationMNIST(dataset_root=few_root, angles=[0, 90, 180, 270])


def build(model=None, plugins=(), **options):
    metrics = evaluator(accuracy_metrics(epoch=True, experience=True), forgetting_metrics(stream=True))
    options = {
        "recipe": Recipe(lr=0.003, steps=6, batch_size=16),
        "evaluator": metrics,
        "plugins": plugins,
        **options,
    }
    return CRWN(model=model or FlyNet(expansion=1), **options)


class Noise(SupervisedPlugin):
    def __init__(self):
        self.generator, self.seen = torch.Generator().manual_seed(5), {}

    def before_forward(self, strategy, **kwargs):
        self.seen[strategy.experience.task_label, "steps"] = strategy.clock.train_iterations
        strategy.mbatch[0] = strategy.mb_x + len(self.seen) * torch.rand(1, generator=self.generator)


def with_scheduler():
    model = MLP(width=16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    return build(
        model, [LRSchedulerPlugin(decay, reset_scheduler=False, reset_lr=False)], optimizer=optimizer
    )


STRATEGIES = {
    "crwn": build,
    "psp": lambda: build(PSPNet(width=16, context="binary")),
    "supsup": lambda: build(
        SupSupNet(width=16), [EarlyStoppingPlugin(1, "train", "Top1_Acc_Exp")], eval_every=1
    ),
    "replay": lambda: build(MLP(width=16), [ReplayPlugin(mem_size=24)]),
    "ewc": lambda: build(MLP(width=16), [EWCPlugin(100)]),
    "lwf": lambda: build(MLP(width=16), [LwFPlugin()]),
    "own plugin": lambda: build(plugins=[Noise()]),
    "scheduler": with_scheduler,
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_resumed_strategy_equals_an_unbroken_one(benchmark, name, tmp_path):
    unbroken, first, second = (STRATEGIES[name]() for _ in range(3))
    expected = learn(unbroken, benchmark, stop=3)
    for task in range(2):
        learn(first, benchmark, task, task + 1)
        first.save(tmp_path)
    assert second.resume(tmp_path) == 2
    assert learn(second, benchmark, 2, 3) == expected
    assert same_state(second.model, unbroken.model)
    assert second.evaluator.get_all_metrics() == unbroken.evaluator.get_all_metrics()


def test_state_that_cannot_be_saved_is_named_on_saving_and_on_resuming(benchmark, tmp_path):
    plugin = Noise()
    plugin.lock = threading.Lock()
    with pytest.warns(UserWarning, match=r"Noise\.lock"):
        build(plugins=[plugin]).save(tmp_path)
    with pytest.warns(UserWarning, match=r"Noise\.lock"):
        build(plugins=[Noise()]).resume(tmp_path)


def test_other_settings_and_other_checkpoints_are_refused(tmp_path):
    build().save(tmp_path)
    with pytest.raises(CRWNError, match=r"recipe\.steps was 6 and is now 7"):
        build(train_steps=7).resume(tmp_path)
    with pytest.raises(CRWNError, match="overwrite=True"):
        build().save(tmp_path)
    build(FlyNet(expansion=2)).save(tmp_path, overwrite=True)
    assert load(tmp_path).units == 2 * 784


def test_a_save_writes_what_changed(tiny_root, tmp_path):
    def files():
        return {path: path.stat() for path in tmp_path.rglob("*") if path.is_file()}

    benchmark, strategy, written = RotationMNIST(12, dataset_root=tiny_root), build(train_steps=1), []
    for train, test in zip(benchmark.train_stream, benchmark.test_stream, strict=True):
        strategy.train(train)
        strategy.eval(test)
        old = files()
        strategy.save(tmp_path)
        same = {
            path: old[path].st_size
            for path, now in files().items()
            if path in old and old[path].st_ino == now.st_ino
        }
        written.append(sum(now.st_size - same.get(path, 0) for path, now in files().items()))
    assert written[-1] < 1.1 * written[2] < written[0] / 4


def test_a_full_disk_keeps_the_last_good_checkpoint(benchmark, tmp_path, monkeypatch):
    strategy = STRATEGIES["psp"]()
    strategy.train(benchmark.train_stream[0])
    strategy.save(tmp_path)
    good = load(tmp_path)
    strategy.train(benchmark.train_stream[1])
    failures = 0
    while True:  # each write of the save fails in its turn
        room = iter(range([0, 1, 1, 1, 2][failures]))

        def fsync(descriptor, room=room):
            if next(room, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        try:
            strategy.save(tmp_path)
            break
        except CRWNError as error:
            assert "No space left" in str(error)
            assert same_state(load(tmp_path), good)
            failures += 1
    assert failures == 4
    assert same_state(load(tmp_path), strategy.model)


@pytest.mark.parametrize("pattern", ["checkpoint.json", "journal-*", "tensors/*"])
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"\x7f" + b[-8:], None])
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, pattern, damage):
    build().save(tmp_path)
    path = next((tmp_path / "checkpoint").glob(pattern))
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(CRWNError, match=path.name):
        load(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    build().save(tmp_path)
    (tmp_path / "checkpoint" / "checkpoint.json").write_text('{"format_version": 99}')
    with pytest.raises(CRWNError, match=r"checkpoint\.json has format 99.*upgrade"):
        load(tmp_path)


VALUES = st.recursive(
    st.none() | st.integers(2, 4) | st.text("ab", max_size=1),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=1), inner),
)


@given(st.lists(VALUES, min_size=2, max_size=6))
def test_the_journal_gives_back_any_document(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("journal")
    checkpoint = Checkpoint(folder)
    for value in values:
        checkpoint.commit({"value": value})
        assert json.dumps(Checkpoint(folder).read()) == json.dumps({"value": value})


@pytest.mark.parametrize("labels", [[3, 3, 3], [0, 1, 0], []])
def test_a_restored_buffer_joins_the_data_of_a_later_task(labels):
    restored = tensors_to_dataset([torch.zeros(len(labels), 12), *[torch.tensor(labels).long()] * 2])
    joined = restored.subset(range(len(labels))).concat(blobs().train_stream[2].dataset)
    assert list(joined.targets_task_labels) == [*labels, *[2] * 48]
