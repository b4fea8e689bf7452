"""A release may add arguments to a model without locking out what earlier ones stored."""

import pytest
from support import blobs, same_state

from crwn_avalanche import CRWN, CRWNError, FlyNet, load
from crwn_avalanche.storage.checkpoint import Checkpoint


def stored_without(folder, change, **arguments):
    strategy = CRWN(model=FlyNet(12, 6, **arguments), train_steps=2, evaluator=None)
    strategy.train(blobs().train_stream[0])
    strategy.save(folder)
    checkpoint = Checkpoint(folder)
    document = checkpoint.read()
    for model in (document["model"], document["settings"]["model"]):
        change(model["arguments"])
    del document["settings"]["recipe"]["warmup_steps"]
    for part, name in document["model"]["files"].items():
        checkpoint.put(part, checkpoint.get(name))
    checkpoint.commit(document)
    return strategy.model


def test_an_argument_that_a_run_lacks_counts_as_its_default(tmp_path):
    model = stored_without(tmp_path, lambda arguments: arguments.pop("expansion"))
    resumed = CRWN(model=FlyNet(12, 6), train_steps=2, evaluator=None)
    assert resumed.resume(tmp_path) == 1 and same_state(resumed.model, model)
    with pytest.raises(CRWNError, match="expansion was 10 and is now 2"):
        CRWN(model=FlyNet(12, 6, expansion=2), train_steps=2, evaluator=None).resume(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"), [({"dropout": 0.1}, "dropout.*upgrade"), ({"units": 7}, "do not fit")]
)
def test_arguments_that_do_not_fit_are_named(tmp_path, change, message):
    stored_without(tmp_path, lambda arguments: arguments.update(change))
    with pytest.raises(CRWNError, match=message):
        load(tmp_path)
