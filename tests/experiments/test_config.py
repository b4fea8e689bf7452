import dataclasses
import subprocess
import sys
from pathlib import Path
from typing import TypedDict, Unpack

import pytest
from networks import timm_folder

from crwn_avalanche import MLP, ContinualModel, CRWNError
from crwn_avalanche.experiments.config.arguments import checked
from crwn_avalanche.experiments.config.config import SHIPPED, find_configs, read_config, shipped_names
from crwn_avalanche.experiments.config.sections import complete
from crwn_avalanche.experiments.config.signatures import parameters_of
from crwn_avalanche.experiments.run import build
from crwn_avalanche.experiments.run.runner import Run

CLEAN = "name: é\nseed: 10\ndata_root: {root}\nrecipe:\n  lr: 0.001\n  epochs: 2\nmodel:\n  name: FlyNet\n"


def read(tmp_path, content, **overrides):
    path = tmp_path / "config.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return dataclasses.asdict(complete(read_config(path, overrides)))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("0.001", "1e-3"),
        lambda text: text.replace("0.001", "1.0E-3"),
        lambda text: text.replace("seed: 10", "seed: 010"),
        lambda text: text.replace("model:\n  name:", "model:"),
        lambda text: f"---\n# a comment\n{text}data:\n\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, save):
    clean = CLEAN.format(root=tmp_path / "data")
    assert read(tmp_path, save(clean)) == read(tmp_path, clean)
    assert read(tmp_path, clean)["recipe"] == {"lr": 0.001, "epochs": 2}


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path.parent)
    for root in ("~/data", "data", "./other/../data"):
        assert read(tmp_path, CLEAN.format(root=root))["data_root"] == str(tmp_path / "data")
    assert read(tmp_path, "seed: 1", data_root="data")["data_root"] == str(tmp_path.parent / "data")


def test_a_value_that_may_be_a_name_is_a_path_only_where_there_is_one(tmp_path):
    (tmp_path / "networks" / "mine").mkdir(parents=True)

    def model(backbone: str | Path | None = None): ...

    for text, meant in (("networks/mine", tmp_path), ("./absent", tmp_path), ("timm/resnet18", Path())):
        assert checked({"backbone": text}, parameters_of(model), "", tmp_path) == {
            "backbone": str(meant / text)
        }


class Shape(TypedDict, total=False):
    width: int
    colour: str


class Unpacking(MLP):
    def __init__(self, **width: Unpack[Shape]):  # named like one of its keys, as the models' **backbone is
        super().__init__(**width)


class Passing(MLP):
    def __init__(self, rank: int = 2, **rest):
        super().__init__(depth=1, **rest)


def test_keyword_arguments_that_are_passed_on_are_keys(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    assert read(tmp_path, "model: mine.Unpacking")["model"] == {"name": "mine.Unpacking", "width": 256}
    assert read(tmp_path, "model: mine.Unpacking", **{"model.colour": "7"})["model"]["colour"] == "7"
    model = read(tmp_path, "model: mine.Passing", **{"model.width": "8"})["model"]
    assert (model["rank"], model["width"], "depth" in model) == (2, 8, False)


class Own(ContinualModel):
    def __init__(self, input_shape=(1, 28, 28), num_classes=10, *, rank: int = 8, seed=0, **options):
        super().__init__(input_shape, num_classes, seed=seed, **options)


def test_a_method_of_the_users_takes_the_backbones_keys(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    model = read(tmp_path, "model: {name: mine.Own, backbone: timm/net}", **{"model.backbone_size": "32"})[
        "model"
    ]
    assert (model["rank"], model["backbone"], model["backbone_size"]) == (8, "timm/net", 32)


def test_a_folder_joins_the_path_only_for_a_module_that_the_config_names(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "beside_the_config.py").write_text("from crwn_avalanche import MLP as Net")
    for name in ("MLP", "crwn_avalanche.MLP", "beside_the_config.Net"):
        read(tmp_path, f"model: {name}")
        assert (str(tmp_path) in sys.path) == name.startswith("beside")


def test_a_flag_that_names_another_class_drops_the_keys_that_it_does_not_take(tmp_path):
    text = "strategy: {name: Replay, mem_size: 9, eval_mb_size: 7}\nmodel: {width: 8}\ndata: {sample: true}"
    config = read(tmp_path, text, strategy="CRWN", **{"data.name": "FolderTasks", "data.path": "photos"})
    assert (config["strategy"]["eval_mb_size"], config["model"]["name"]) == (7, "FlyNet")
    assert not {"mem_size", "width", "sample"} & {*config["strategy"], *config["model"], *config["data"]}
    with pytest.raises(CRWNError, match=r"unknown key strategy\.mem_size for Naive"):
        read(tmp_path, text, strategy="Naive", **{"strategy.mem_size": "5"})
    with pytest.raises(CRWNError, match=r"unknown key model\.widht"):
        read(tmp_path, "model: {name: MLP, widht: 8}", model="MLP")


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("scenario: class", {}),
        ("data: {scenario: class}", {}),
        ("data: {scenario: task}", {"scenario": "class"}),
        ("scenario: task", {"data.scenario": "class"}),
    ],
)
def test_the_spellings_of_the_scenario(tmp_path, text, flags):
    config = read(tmp_path, text, **flags)
    assert config["scenario"] == "class" and "scenario" not in config["data"]


def test_a_functions_own_scenario_stays_its_own(tmp_path):
    config = read(
        tmp_path, "scenario: class\ndata: {name: avalanche.benchmarks.classic.CORe50, scenario: nc}"
    )
    assert (config["scenario"], config["data"]["scenario"]) == ("class", "nc")


def test_flags_take_their_keys_types(tmp_path):
    flags = {
        "recipe.steps": "5",
        "recipe.lr": "1e-2",
        "name": "123",
        "data.angles": "[0, 7.5]",
        "devices": "2",
    }
    config = read(
        tmp_path,
        CLEAN.format(root="data") + "published: 90",
        **flags,
        **{"strategy.router": "true", "model.units": "null"},
    )
    assert (config["recipe"], config["name"], config["devices"]) == ({"lr": 0.01, "steps": 5}, "123", 2)
    assert (config["data"]["angles"], config["strategy"]["router"]) == ([0, 7.5], True)
    assert config["published"] is config["model"]["units"] is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("seed: 1\nseed: 2", "'seed' is given twice, on lines 1 and 2"),
        ("recipe: {lr: 1, lr: 2}", "'lr' is given twice"),
        ("sead: 1", "unknown key sead. Did you mean 'seed'"),
        ("model: {expansoin: 1}", "model.expansoin for FlyNet. Did you mean 'expansion'"),
        ("epochs: 1", "Did you mean 'recipe.epochs'"),
        ("model: mlp", "Did you mean 'MLP'"),
        ("recipe: {lr:1}", "space after the colon"),
        ("seed:1", "with the space"),
        ("data: photos", r"^(?!.*DatasetTasks).*name: FolderTasks, path"),
        ("model: FlyNett", "Did you mean 'FlyNet'"),
        ("model: os.system", "not a ContinualModel"),
        ("strategy: EWC", "strategy.ewc_lambda is missing"),
        ("seed: 1.5", "seed must be a whole number, not 1.5"),
        (f"seed: {2**70}", "seed must be at most"),
        ("folder: here", "unknown key folder"),
        ("scenario: task\ndata: {scenario: class}", "give only one"),
        ("data: {scenario: classes}", "Did you mean 'class'"),
        ("strategy: {plugins: [Replayplugin]}", r"plugins\[0\].name cannot be .* 'ReplayPlugin'"),
        ("strategy: {plugins: [{mem_size: 2}]}", "must have a name"),
        ("strategy: {plugins: [{name: ReplayPlugin, mem_size: many}]}", "mem_size must be a whole number"),
        ("strategy: {plugins: [EWCPlugin]}", "ewc_lambda is missing"),
        ("strategy: {plugins: [os.system]}", "not a BasePlugin"),
        ("strategy: {plugins: ReplayPlugin}", "must be a list"),
        ("seed: true", "seed must be a whole number, not True"),
        ("seed:", "seed must be a whole number"),
        ("recipe: {lr: fast}", "recipe.lr must be a number, not 'fast'"),
        ("recipe: [1]", "recipe must be lines of"),
        ("tasks: 0", "tasks must be a whole number of at least 1"),
        ("evaluate: some", "all, seen, current"),
        ("format_version: 99", "newer"),
        ("seed: [", "not valid YAML: line 1"),
        ("seed: !!python/object/apply:len [[]]", "not valid YAML"),
        (b"name: \xe9", "not UTF-8"),
        ("", "empty"),
        ("- 1", "key: value"),
        pytest.param("#" * 300_000, "larger than", id="large"),
        pytest.param("a: " + "[" * 5000, "nested", id="deep"),
        ("a: &a [*a]", "aliases"),
    ],
)
def test_errors_name_the_cause(tmp_path, content, cause):
    with pytest.raises(CRWNError, match=cause):
        read(tmp_path, content)


# Those for folders of images are run in strategies/test_in_network.py.
@pytest.mark.parametrize("name", [n for n in shipped_names() if not n.startswith(("pacs/", "omniglot/"))])
def test_every_shipped_config_builds(name, tiny_root, tmp_path):
    flags = {} if name == "sample" else {"data_root": str(tiny_root)}
    if name.startswith("cifar100/scratch"):  # those without a network
        units = "units" if name.endswith(("scratch", "tasks")) else "encoder_units"
        flags = {"data.source": str(tiny_root), f"model.{units}": "200", "data.n_experiences": "5"}
    elif name.startswith("cifar100/"):  # neither the data nor the network may be fetched
        needs_attention = name.endswith(("aper", "ranpac-adapted", "ease", "coda-prompt"))
        timm_folder(tmp_path, "test_vit" if needs_attention else "test_resnet")
        flags = {"data.source": str(tiny_root), "model.backbone": str(tmp_path), "model.backbone_size": "32"}
        flags |= {"model.units": "200"} if name.startswith(("cifar100/ranpac", "cifar100/crwn")) else {}
    run = Run(read_config(SHIPPED / f"{name}.yaml", flags))
    assert build.build_strategy(run.config, run.model).model is run.model
    assert bool(run.config.data.get("sample")) == (name == "sample")


def test_the_papers_table_has_13_rows():
    assert sum(read_config(path).published > 89 for path in find_configs("paper")) == 13


@pytest.mark.slow
def test_the_subpackages_come_with_the_package():
    code = "import crwn_avalanche as crwn; print(crwn.analysis.phylogeny.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "phylogeny"


@pytest.mark.parametrize(
    ("in_file", "flags", "expected"),
    [
        ("order_seed: 3", {"data.class_order": "[1, 0]"}, ([1, 0], None)),
        ("class_order: [1, 0]", {"data.order_seed": "3"}, (None, 3)),
        ("order_seed: 3", {"data.order_seed": "4", "data.class_order": "[1, 0]"}, ([1, 0], 4)),
    ],
)
def test_a_flag_for_the_class_order_replaces_the_files(tmp_path, in_file, flags, expected):
    data = read(tmp_path, f"data: {{name: SplitClasses, source: CIFAR10, {in_file}}}", **flags)["data"]
    assert (data["class_order"], data["order_seed"]) == expected
