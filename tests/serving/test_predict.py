import csv
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, FlyNet, predict
from crwn_avalanche.cli import main

# Each class is a bright square in a place of its own.
CORNERS = {"=cat": (0, 0), "dog [red]": (0, 4), "bus": (4, 0), "vélo": (4, 4)}
TASKS = {"pets": ["=cat", "dog [red]"], "0": ["bus", "vélo"]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, draws = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for task, classes in TASKS.items():
        for name in classes:
            (root / task / name).mkdir(parents=True)
            for number in range(40):
                image = draws.integers(0, 40, (8, 8), np.uint8)
                image[CORNERS[name][0] :, CORNERS[name][1] :][:4, :4] += 200
                Image.fromarray(image).save(root / task / name / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def benchmark(root):
    return crwn.FolderTasks(root, task_order=list(TASKS), mean=0.3, std=0.5)


def train(benchmark, kind=crwn.FlyNet, tasks=2, **options):
    model = kind(benchmark.input_shape, benchmark.n_classes)
    recipe = crwn.Recipe(optimizer="adam", lr=0.05, steps=30)
    crwn.CRWN(model=model, recipe=recipe, evaluator=None, **options).train(benchmark.train_stream[:tasks])
    return model


@pytest.fixture(scope="module")
def model(benchmark):
    return train(benchmark)


def test_predictions_apply_the_models_own_preprocessing(model, root):
    file = root / "pets/dog [red]/3.png"
    x = (torch.from_numpy(np.array(Image.open(file))).float() / 255 - 0.3) / 0.5
    (prediction,) = predict(model, file, "pets")
    assert (prediction.class_name, prediction.task, prediction.task_from) == ("dog [red]", "pets", "given")
    assert prediction.confidence == pytest.approx(model(x[None, None], 0)[0, [0, 2]].softmax(0)[1].item())


def test_a_photograph_of_another_size_and_mode_is_converted(model, root, tmp_path):
    Image.open(root / "0/vélo/0.png").resize((90, 60)).convert("RGB").save(tmp_path / "a.JPG")
    assert predict(model, tmp_path, 1)[0].class_name == "vélo"


def test_a_task_answers_only_with_its_own_classes(model, root):
    predictions = predict(model, root, "pets")
    assert len(predictions) == 160
    assert {each.class_name for each in predictions} == set(TASKS["pets"])


def test_text_is_a_name_before_it_is_a_label(model, root):
    file = root / "0/bus/0.png"
    assert [predict(model, file, task)[0].task for task in ("0", 0, "1")] == ["0", "pets", "0"]
    with pytest.raises(CRWNError, match="Did you mean 'pets'"):
        predict(model, file, "pet")


def test_a_router_names_the_task_and_flags_strangers(benchmark, root, tmp_path):
    Image.new("L", (8, 8), 255).save(tmp_path / "blank.png")
    *known, stranger = predict(train(benchmark, router={"components": 2}), [root, tmp_path])
    assert all(each.file.startswith(str(root / each.task / each.class_name)) for each in known)
    assert {each.task_from for each in known} == {"router"}
    assert stranger.unknown
    assert sum(each.unknown for each in known) < len(known) / 2


@pytest.mark.parametrize(
    ("kind", "tasks", "task", "source"),
    [
        ("FlyNet", 1, "pets", "only"),
        ("SupSupNet", 2, "pets", "inferred"),
        ("MLP", 1, None, None),
    ],
)
def test_without_a_task_the_answer_says_how_it_was_chosen(benchmark, root, kind, tasks, task, source):
    model = train(benchmark, getattr(crwn, kind), tasks)
    (prediction,) = predict(model, root / "pets/=cat/0.png")
    assert (prediction.task_from, prediction.unknown) == (source, None)
    if source == "inferred":
        assert prediction.class_name in TASKS[prediction.task]
    else:
        assert (prediction.class_name, prediction.task) == ("=cat", task)


def test_the_three_formats(model, root, tmp_path, capsys):
    crwn.save(model, tmp_path)
    files = [root / "pets/=cat/0.png", root / "pets/dog [red]/0.png"]

    def printed(format):
        assert main(["predict", str(tmp_path), *map(str, files), "--task", "pets", "--format", format]) == 0
        return capsys.readouterr()

    rows = json.loads(printed("json").out)
    assert [(row["file"], row["class"], row["task"]) for row in rows] == [
        (str(file), file.parent.name, "pets") for file in files
    ]
    cells = list(csv.DictReader(io.StringIO(printed("csv").out)))
    assert [row["class"] for row in cells] == ["'=cat", "dog [red]"]
    assert float(cells[0]["confidence"]) == rows[0]["confidence"]
    table = printed("table")
    assert (table.out.splitlines()[2].count("dog [red]"), table.err) == (2, "")


def test_a_model_that_cannot_tell_the_task_asks_for_it(model, root):
    with pytest.raises(CRWNError, match=r"name one with --task.*'pets', '0'"):
        predict(model, root)


def test_a_damaged_file_is_named_and_costs_no_other_prediction(model, root, tmp_path, capsys):
    files = sorted((root / "pets").glob("*/*.png"))
    (cut := tmp_path / "cut.png").write_bytes(files[0].read_bytes()[:60])
    given = [cut, *files[:70], tmp_path / "missing.png", *files[70:]]
    with pytest.raises(crwn.UnreadableImages, match=r"cut\.png.*and 1 more file") as raised:
        predict(model, given, "pets")
    assert list(raised.value.problems) == [str(cut), str(tmp_path / "missing.png")]
    assert [(each.file, each.class_name) for each in raised.value.predictions] == [
        (str(file), file.parent.name) for file in files
    ]
    crwn.save(model, tmp_path / "model")
    assert main(["predict", str(tmp_path / "model"), *map(str, given), "--task=pets", "--format=json"]) == 1
    printed = capsys.readouterr()
    assert len(json.loads(printed.out)) == 80
    assert ["cut.png" in line for line in printed.err.splitlines()] == [True, False]
    assert main(["predict", str(tmp_path / "model"), str(cut), "--task=pets", "--format=csv"]) == 1


def test_a_dangling_link_in_a_folder_spares_the_other_predictions(model, root, tmp_path):
    (tmp_path / "good.png").write_bytes(next((root / "pets").glob("*/*.png")).read_bytes())
    (tmp_path / "gone.png").symlink_to(tmp_path / "nowhere.png")
    with pytest.raises(crwn.UnreadableImages, match=r"gone\.png") as raised:
        predict(model, tmp_path, "pets")
    assert [each.file for each in raised.value.predictions] == [str(tmp_path / "good.png")]


def test_bad_input(model, root, tmp_path):
    with pytest.raises(CRWNError, match="no images in"):
        predict(model, tmp_path, "pets")
    with pytest.raises(CRWNError, match=r"missing\.png does not exist"):
        predict(model, [root, tmp_path / "missing.png"], "pets")
    with pytest.raises(CRWNError, match="does not say how an image file becomes its input"):
        predict(crwn.FlyNet((1, 8, 8)), root)


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(
    ("data", "task"),
    [
        ("{name: FolderTasks, path: ROOT}", "pets"),
        (
            "{name: TransformTasks, base: ROOT/pets, transforms: {up: {name: RandomVerticalFlip}, same: }}",
            "same",
        ),
    ],
)
def test_from_a_config_to_a_prediction_by_commands(root, tmp_path, capsys, data, task):
    config, out, image = tmp_path / "own.yaml", str(tmp_path / "run"), root / "pets" / "=cat" / "0.png"
    config.write_text(f"data: {data.replace('ROOT', root.as_posix())}\nrecipe: {{steps: 60}}\nreport: false")
    assert main(["run", str(config), "--out", out]) == 0
    capsys.readouterr()
    assert main(["predict", out, str(image), "--task", task, "--format", "json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["class"], row["task"]) == ("=cat", task)


@pytest.mark.parametrize("images", [torch.zeros(1, 28, 28), [torch.zeros(1, 28, 28)], Image.new("L", (9, 9))])
def test_one_image_in_memory_gives_one_prediction(images):
    model = FlyNet(expansion=1)
    model.add_task(0)
    model.metadata["preprocessing"] = {"shape": [1, 28, 28], "mean": [0.5], "std": [0.5]}
    assert [each.file for each in predict(model, images)] == ["input 0"]
