"""Plain modules and a method of one's own that adapts its network, named in configs."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import photographs, transformers_folder
from support import results_of

import crwn_avalanche

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "first_lora.py"


@pytest.fixture(autouse=True)
def images(crwn, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    x, y = photographs(6)
    np.savez("images.npz", x=x.numpy(), y=y.numpy())
    yield
    sys.modules.pop("first_lora", None)


def config(name, **keys):
    data = {"name": "SplitClasses", "source": "images.npz", "n_experiences": 3, "scenario": "class"}
    Path(f"{name}.yaml").write_text(json.dumps({"data": data, "report": False, **keys}))
    return f"{name}.yaml"


def test_the_manuals_method_joins_a_comparison(crwn):
    assert len(EXAMPLE.read_text(encoding="utf-8").splitlines()) < 60
    shutil.copy(EXAMPLE, ".")
    transformers_folder(Path("net"))
    own = config("own", model={"name": "first_lora.FirstLoRA", "backbone": "./net", "rank": 2})
    status, printed = crwn(
        "compare", own, config("ncm", strategy="ClosedForm", model={"name": "NCM", "backbone": "./net"})
    )
    assert status == 0 and re.search(r"own +│ +(100|[6-9]\d)\.\d\d", printed), printed
    assert crwn("run", own, "--tasks=1", "--out=first")[0] == 0
    last, first = map(crwn_avalanche.load, ("runs/comparison/own/seed-0", "first"))
    assert last.experience == 2 and last.up[0].any() and torch.equal(last.up[0], first.up[0])


@pytest.mark.parametrize(
    "model",
    [
        {"name": "avalanche.models.SimpleMLP", "hidden_size": 32},
        {"name": "SharedNet", "backbone": "avalanche/SimpleMLP"},
    ],
)
def test_a_config_names_a_plain_network_that_gets_the_datas_sizes(model, crwn):
    file = config(
        "plain", strategy={"name": "Replay", "mem_size": 12}, model=model, recipe={"epochs": 20, "lr": 0.01}
    )
    for words in (["--tasks=2"], ["--resume", "--evaluate=seen"]):
        status, printed = crwn("run", file, "--out=run", *words)
        assert status == 0, printed
    assert results_of(Path("run"))["final_accuracy"] > 0.5


def test_a_run_can_be_tested_at_its_end_alone(crwn):
    assert (
        crwn(
            "run",
            config("ncm", strategy="ClosedForm", model="NCM"),
            "--evaluate=final",
            "--out=run",
            "--report=true",
        )[0]
        == 0
    )
    results = results_of(Path("run"))
    assert results["accuracy_matrix"] == [[None] * 3, [None] * 3, [1] * 3] and results["final_accuracy"] == 1


def test_a_model_that_reads_only_the_pooled_output_is_not_said_to_differ_in_it(crwn):
    transformers_folder(Path("net"))
    for name, keys in {"NCM": {}, "CentroidNet": {}, "SLDA": {"backbone_output": "blocks"}}.items():
        file = config(name, strategy="ClosedForm", model={"name": name, "backbone": "./net", **keys})
        printed = crwn("compare", file)[1]
    assert "pooled (NCM, CentroidNet); blocks (SLDA)" in printed
