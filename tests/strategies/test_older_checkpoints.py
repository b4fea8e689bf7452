"""A strategy's checkpoint of an earlier release is brought up to date when it is read."""

from support import blobs

from crwn_avalanche import CRWN, FlyNet
from crwn_avalanche.avalanche.strategies.online import OnlineTask
from crwn_avalanche.storage.checkpoint import Checkpoint


def build():
    return CRWN(model=FlyNet(12, 6), train_steps=1, evaluator=None)


def test_it_resumes_with_moved_classes_and_goes_on_with_a_stream_without_labels(tmp_path):
    first, stream = build(), blobs(return_task_id=False).train_stream
    first.train(stream[0])
    first.kept = [OnlineTask(seed=7)]
    first.save(tmp_path)
    today = build()
    assert today.resume(tmp_path) == 1 and not today.extend_tasks

    checkpoint = Checkpoint(tmp_path)
    document = checkpoint.read()
    del document["extend_tasks"], document["state"]["unfinished"]
    (kept,) = document["state"]["strategy"]["value"]['"kept"']
    kept["value"]["module"] = "crwn_avalanche.strategies.online"
    for part, name in document["model"]["files"].items():
        checkpoint.put(part, checkpoint.get(name))
    checkpoint.commit(document)
    head = tmp_path / "checkpoint" / "checkpoint.json"
    head.write_text(head.read_text().replace('"format_version": 2', '"format_version": 1'))
    second = build()
    second.resume(tmp_path)
    second.train(stream[1:])
    assert second.kept == [OnlineTask(seed=7)] and second.model.catalog[0].classes == [*range(6)]
