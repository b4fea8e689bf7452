"""A Lightning checkpoint resumes where it was taken, and opens as a model."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from PIL import Image
from safetensors.torch import load_file
from support import blobs, same_state
from trainers import BARE, SAVING, Steps, small_module

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, StreamDataModule, fit_stream
from crwn_avalanche.cli import main

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
MODELS = {
    "flynet": lambda: crwn.FlyNet(12, 6),
    "supsup": lambda: crwn.SupSupNet(12, 6, width=8),
    "batch-ensemble": lambda: crwn.BatchEnsembleNet(12, 6, width=8),
}


def keep_all(folder, **options):
    return ModelCheckpoint(folder, save_top_k=-1, **options)


@pytest.mark.parametrize(
    ("name", "budget", "when", "held_out"),
    [
        ("flynet", {"epochs": 2}, {}, 0),
        ("flynet", {"epochs": 2}, {"every_n_train_steps": 3}, 0.2),
        ("flynet", {"steps": 7}, {}, 0.2),
        ("supsup", {"steps": 7}, {}, 0),
        ("batch-ensemble", {"steps": 7}, {"every_n_train_steps": 2}, 0),
    ],
)
def test_a_stream_resumes_from_any_checkpoint_as_if_unbroken(tmp_path, name, budget, when, held_out):
    def learn(**options):
        module = small_module(MODELS[name](), schedule="linear", **budget)
        fit_stream(module, StreamDataModule(blobs(validation_size=held_out)), **options)
        return module.model

    whole = learn(callbacks=[keep_all(tmp_path, **when)], **SAVING)
    files = [file for file in tmp_path.iterdir() if torch.load(file)["crwn"]["position"] == 1]
    assert len(files) >= 2
    for file in files:
        resumed = learn(ckpt_path=file, **BARE)
        assert same_state(resumed, whole), file.name
        assert (resumed.task_labels, resumed.metadata) == (whole.task_labels, whole.metadata)


@pytest.mark.parametrize(("position", "released"), [(None, False), (2, False), (None, True)])
def test_a_trainer_resumes_the_task_of_its_checkpoint(tmp_path, position, released):
    whole, data = small_module(), StreamDataModule(blobs())
    Trainer(max_epochs=1, **BARE).fit(whole, data)
    data.position = 1
    Trainer(max_epochs=3, callbacks=[keep_all(tmp_path, filename="{epoch}")], **SAVING).fit(whole, data)
    file = tmp_path / "epoch=0.ckpt"
    if released:
        content = torch.load(file)
        content["crwn"] = {"format_version": 1} | {key: content["crwn"][key] for key in ("tasks", "metadata")}
        torch.save(content, file)
    resumed, data = small_module(), StreamDataModule(blobs(), position=position)
    Trainer(max_epochs=3, **BARE).fit(resumed, data, ckpt_path=file)
    assert same_state(resumed.model, whole.model)
    assert (data.position, resumed.model.metadata) == (1, whole.model.metadata)


def test_a_task_that_was_stopped_early_is_not_taken_up_again(tmp_path):
    def stopping():
        return EarlyStopping("train/loss", patience=1, min_delta=100)

    whole, steps = small_module(epochs=9), Steps()
    fit_stream(
        whole,
        StreamDataModule(blobs()),
        callbacks=[stopping(), keep_all(tmp_path, filename="{epoch}")],
        **SAVING,
    )
    resumed = small_module(epochs=9)
    fit_stream(
        resumed,
        StreamDataModule(blobs()),
        ckpt_path=tmp_path / "epoch=1.ckpt",
        callbacks=[stopping(), steps],
        **BARE,
    )
    assert len(steps.taken) == 2 and same_state(resumed.model, whole.model)


def test_the_last_checkpoint_is_found_and_other_data_is_refused(tmp_path):
    def run(benchmark, **options):
        saver = ModelCheckpoint(tmp_path, save_last=True)
        fit_stream(
            module := small_module(), StreamDataModule(benchmark), callbacks=[saver], **SAVING, **options
        )
        return module.model

    whole = run(blobs())
    assert same_state(run(blobs(), ckpt_path="last", start=1), whole)
    scores = Trainer(**BARE).test(small_module(), StreamDataModule(blobs()), tmp_path / "last.ckpt", False)
    assert "test/accuracy/task_002" in scores[0]
    with pytest.raises(CRWNError, match=r"taken in the tasks \[2\]"):
        run(blobs(return_task_id=False), ckpt_path="last")


def test_load_and_predict_open_a_checkpoint(tiny_root, tmp_path, capsys):
    module = crwn.CRWNModule(crwn.FlyNet(units=100), recipe=crwn.Recipe(steps=2), router=True)
    data = StreamDataModule(crwn.RotationMNIST(2, dataset_root=tiny_root))
    fit_stream(module, data, **BARE).save_checkpoint(file := tmp_path / "last.ckpt")
    model = crwn.load(file)
    assert same_state(model, module.model) and model.metadata == module.model.metadata and not model.training
    Image.linear_gradient("L").save(image := tmp_path / "ramp.png")
    assert main(["predict", str(file), str(image), "--format", "csv"]) == 0
    assert f",{crwn.predict(module.model, image)[0].class_name}," in capsys.readouterr().out


def test_load_opens_the_released_checkpoint():
    recorded = load_file(FORMAT_1 / "logits.safetensors")
    logits = crwn.load(FORMAT_1 / "lightning.ckpt")(recorded["x"], 5)
    torch.testing.assert_close(logits, recorded["FlyNet"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: {**content, "callbacks": Path("an object")}, "holds Python objects"),
        (lambda content: {"state_dict": {}}, "not the checkpoint of a CRWNModule"),
        (lambda content: {**content, "crwn": {"format_version": 99}}, "upgrade"),
        (lambda content: {**content, "hyper_parameters": {}}, "damaged"),
        (lambda content: {**content, "state_dict": {}}, "do not fit"),
    ],
)
def test_load_refuses_other_content(tmp_path, change, message):
    torch.save(change(torch.load(FORMAT_1 / "lightning.ckpt", weights_only=True)), tmp_path / "a.ckpt")
    with pytest.raises(CRWNError, match=message):
        crwn.load(tmp_path / "a.ckpt")


def test_load_refuses_a_missing_or_cut_file(tmp_path):
    with pytest.raises(CRWNError, match="does not exist"):
        crwn.load(file := tmp_path / "a.ckpt")
    shutil.copyfile(FORMAT_1 / "lightning.ckpt", file)
    for length in (1000, 0):
        file.write_bytes(file.read_bytes()[:length])
        with pytest.raises(CRWNError, match="damaged"):
            crwn.load(file)


@pytest.mark.slow
def test_load_does_not_import_lightning_for_its_checkpoint():
    code = "import sys, crwn_avalanche; crwn_avalanche.load(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, FORMAT_1 / "lightning.ckpt"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in modules and not {"avalanche", "lightning"} & set(modules)
