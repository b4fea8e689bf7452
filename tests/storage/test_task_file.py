import copy
import json

import pytest
import safetensors.torch
import torch
from networks import transformers_folder

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, load_task, save_task
from crwn_avalanche.models.routing.router import Router

X = torch.randn(30, 1, 6, 6, generator=torch.Generator().manual_seed(0))
PREPROCESSING = {"shape": [1, 6, 6], "mean": [0.5], "std": [0.5]}


def make(kind="FlyNet", names=("day", "night"), classes="abc", router=None, **arguments):
    """A model whose tasks differ from freshly made ones, as trained tasks do."""
    model = getattr(crwn, kind)((1, 6, 6), 3, **arguments).eval()
    model.router = router
    for label, name in enumerate(names):
        model.add_task(label)
        for parameter in model.task(label).parameters():
            parameter.data = torch.randn(parameter.shape, generator=model.generator(name))
        model.finish_task(label)
        if router is not None:
            router.fit_task(model, label, [(X + 4 * len(name), torch.arange(30) % 3)])
    model.metadata = {
        "task_names": {str(label): name for label, name in enumerate(names)},
        "task_classes": {str(label): [0, 2] for label in range(len(names))},
        "class_names": list(classes),
        "preprocessing": PREPROCESSING,
    }
    return model


@pytest.fixture
def file(tmp_path):
    save_task(make(), "night", tmp_path / "night.safetensors")
    return tmp_path / "night.safetensors"


@pytest.mark.parametrize(
    "kind", ["FlyNet", "NeuroModNet", "TGSH", "SupSupNet", "BatchEnsembleNet", "PSPNet", "MTLNet"]
)
def test_a_task_answers_alike_in_another_model(tmp_path, kind):
    source, target = make(kind), make(kind, ["sun", "rain"])
    others = target(X, 1)
    source.metadata["task_signatures"] = {"1": [[30, 0.5]]}
    save_task(source, "night", tmp_path / "task")
    assert load_task(target, tmp_path / "task") == 2 and target.catalog[2].signatures == [[30, 0.5]]
    assert torch.equal(target(X, 2), source(X, 1))
    assert torch.equal(target(X, 1), others)
    assert (target.metadata["task_names"]["2"], target.metadata["task_classes"]["2"]) == ("night", [0, 2])


def test_the_papers_context_takes_kilobytes(tmp_path):
    model = crwn.FlyNet()
    model.add_task(7)
    save_task(model, 7, tmp_path / "task")
    assert (tmp_path / "task").stat().st_size < 33_000
    assert load_task(crwn.FlyNet(), tmp_path / "task") == 7


def test_a_task_keeps_its_class_names_through_a_checkpoint(file, tmp_path):
    target = make(names=["sun"], classes="xyz")
    load_task(target, file)
    crwn.save(target, tmp_path / "model")
    loaded = crwn.load(tmp_path / "model")
    assert [loaded.catalog.class_names(label) for label in (0, 1)] == [list("xyz"), list("abc")]
    assert not loaded.catalog.shares_classes


def test_the_router_part_travels_and_leaves_with_the_task(tmp_path):
    source, target = make(router=Router(components=2)), make(names=["sun"], router=Router(components=2))
    before = copy.deepcopy(target)
    save_task(source, "night", tmp_path / "task")
    label = load_task(target, tmp_path / "task", label=5)
    assert target.router.route(target, X + 20).tasks.unique().tolist() == [5]
    target.remove_task(label)
    assert target.state_dict().keys() == before.state_dict().keys()
    assert "night" not in json.dumps(target.metadata)
    assert torch.equal(target(X + 20), before(X + 20))

    empty = crwn.FlyNet((1, 6, 6), 3)
    load_task(empty, tmp_path / "task")
    assert (empty.router.task_labels, empty.metadata["preprocessing"]) == ([1], PREPROCESSING)
    with pytest.raises(CRWNError, match="this one has none to find the task"):
        load_task(make(names=["sun"]), tmp_path / "task")
    with pytest.raises(CRWNError, match="router of size 196"):
        load_task(make(names=["sun"], router=Router(components=2, size=9)), tmp_path / "task")


class Negated(crwn.FlyNet):
    def forward_task(self, features, task):
        return -super().forward_task(features, task)


def renormalised():
    model = make(names=["sun"])
    model.metadata["preprocessing"] = {**PREPROCESSING, "mean": [0.1]}
    return model


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: make(names=["sun"], seed=1), "other fixed matrices"),
        (lambda: make(names=["sun"], expansion=5), "other fixed matrices"),
        (lambda: make("NeuroModNet", ["sun"]), "other fixed matrices"),
        (lambda: Negated((1, 6, 6), 3), "built unlike"),
        (renormalised, "preprocessing"),
        (lambda: make(names=["sun"], router=Router(components=2)), "saved without a router"),
        (make, "already has a task called 'night'"),
    ],
)
def test_a_model_that_does_not_fit_refuses_and_stays_as_it_was(file, target, message):
    model = target()
    keys, metadata = list(model.state_dict()), copy.deepcopy(model.metadata)
    with pytest.raises(CRWNError, match=message):
        load_task(model, file)
    assert (list(model.state_dict()), model.metadata) == (keys, metadata)


def test_a_whole_network_of_another_width_is_refused(tmp_path):
    save_task(make("MTLNet", width=8), 0, tmp_path / "task")
    target = make("MTLNet", [], width=9)
    with pytest.raises(CRWNError, match="built unlike"):
        load_task(target, tmp_path / "task")
    assert not target.tasks


def test_nothing_is_overwritten_unasked(file):
    with pytest.raises(CRWNError, match="label 0"):
        load_task(make(), file, name="dusk", label=0)
    with pytest.raises(CRWNError, match="overwrite"):
        save_task(make(), "day", file)
    assert load_task(make(names=[]), file) == 1
    save_task(make(), "day", file, overwrite=True)
    assert load_task(make(names=[]), file) == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:200], "cannot read"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "does not match its digest"),
        (lambda content: content.replace(b"night", b"right"), "does not match its digest"),
        (lambda content: content.replace(b'version\\": 2', b'version\\": 9'), "format 9"),
        (lambda content: safetensors.torch.save({"x": X}), "not written by save_task"),
    ],
)
def test_a_bad_file_is_refused(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(CRWNError, match=message):
        load_task(make(names=[]), file)


def test_a_task_brings_the_scenario_that_it_was_learned_in(tmp_path):
    source, fresh = make(), make(names=[])
    source.catalog.scenario = "task"
    save_task(source, "night", tmp_path / "task")
    assert torch.equal(fresh(X, load_task(fresh, tmp_path / "task")), source(X, 1))
    with pytest.raises(CRWNError, match="among its own classes, but in this one every output"):
        load_task(make(names=["sun"]), tmp_path / "task")
    save_task(make(), "night", tmp_path / "unmasked")
    with pytest.raises(CRWNError, match="every output may answer, but in this one"):
        load_task(fresh, tmp_path / "unmasked", name="dusk")
    assert fresh.task_labels == [1]


def test_a_task_is_refused_where_the_backbone_would_show_it_other_pixels(tmp_path):
    transformers_folder(folder := tmp_path / "network")

    def behind(names, **options):
        return make(names=names, units=20, backbone=str(folder), **options)

    source = behind(["night"], backbone_crop=0.6)
    save_task(source, "night", tmp_path / "task")
    for target in (behind(["sun"]), behind([], backbone_crop=False)):
        before = target.backbone.describe()
        with pytest.raises(CRWNError, match="other settings of the network"):
            load_task(target, tmp_path / "task")
        assert target.backbone.describe() == before
    for target in (behind([]), behind(["sun"], backbone_crop=0.6)):
        assert torch.equal(target(X, load_task(target, tmp_path / "task")), source(X, 0))


def test_a_task_of_unknown_preprocessing_does_not_get_the_models(tmp_path):
    source = make()
    del source.metadata["preprocessing"]
    save_task(source, "night", tmp_path / "task")
    with pytest.raises(CRWNError, match="with the preprocessing None"):
        load_task(make(names=["sun"]), tmp_path / "task")


def test_loading_from_a_missing_folder_says_so(tmp_path):
    with pytest.raises(crwn.CRWNError, match="that folder does not exist"):
        crwn.load(tmp_path / "nowhere")
    with pytest.raises(crwn.CRWNError, match=r"checkpoint\.json does not exist"):
        crwn.load(tmp_path)
