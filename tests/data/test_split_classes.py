"""Any source, cut by class, by rotation or by permutation, under each scenario."""

import functools
import hashlib
import http.server
import io
import pickle
import tarfile
import threading

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from support import write_mnist
from torch.utils.data import TensorDataset
from torchvision import datasets

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, SplitClasses
from crwn_avalanche.data.sources.files import ImageFiles
from crwn_avalanche.experiments.config.config import read_config
from crwn_avalanche.experiments.config.sections import complete
from crwn_avalanche.experiments.run.build import build_benchmark

NAMES = ["apple", "aquarium_fish", "bee", "beetle", "sea", "train"]
X = np.random.default_rng(0).integers(0, 256, (24, 32, 32, 3), dtype=np.uint8)
Y = np.arange(24) % 6
SPLITS = {"train": slice(0, 18), "test": slice(18, 24)}
PIXELS = torch.from_numpy(X).permute(0, 3, 1, 2).float() / 255


def everything(task):
    return task.inputs(torch.arange(len(task)))


def classes(data):
    return [task.targets.unique().tolist() for task in data.train]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, lines = tmp_path_factory.mktemp("data") / "photos", ["path,label,split"]
    for split, rows in SPLITS.items():
        for number in range(24)[rows]:
            file = root / split / NAMES[Y[number]] / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(X[number]).save(file)
            lines.append(f"{file.relative_to(root.parent)},{NAMES[Y[number]]},{split}")
    (root.parent / "list.csv").write_text("\n".join(lines))
    labels = np.array(NAMES)[Y]
    np.savez(root.parent / "a.npz", x_train=X[:18], y_train=labels[:18], x_test=X[18:], y_test=labels[18:])
    return root


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture
def cifar(tmp_path, monkeypatch):
    """The images as CIFAR-100's archive, on a local server and with checksums to match."""
    contents = {"meta": pickle.dumps({"fine_label_names": NAMES})}
    for split, rows in SPLITS.items():
        planes = X[rows].transpose(0, 3, 1, 2).reshape(-1, 3072)
        contents[split] = pickle.dumps({"data": planes, "fine_labels": Y[rows].tolist()})
    archive = tmp_path / "served.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        for name, content in contents.items():
            member = tarfile.TarInfo(f"cifar-100-python/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    md5 = {name: hashlib.md5(c).hexdigest() for name, c in {**contents, "tgz": archive.read_bytes()}.items()}
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name, value in {
            "url": f"http://127.0.0.1:{server.server_port}/{archive.name}",
            "tgz_md5": md5["tgz"],
            "train_list": [["train", md5["train"]]],
            "test_list": [["test", md5["test"]]],
            "meta": {**datasets.CIFAR100.meta, "md5": md5["meta"]},
        }.items():
            monkeypatch.setattr(datasets.CIFAR100, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("CRWN_CACHE", str(tmp_path / "cache"))
        yield archive
        server.shutdown()


def test_every_kind_of_source_gives_the_same_tasks(folder, cifar):
    order = np.random.RandomState(1993).permutation(6)
    train, test = (TensorDataset(PIXELS[rows], torch.from_numpy(Y[rows])) for rows in SPLITS.values())
    sources = [
        (source, {}) for source in ("cifar-100", folder, folder.parent / "list.csv", folder.parent / "a.npz")
    ]
    for source, more in [*sources, (train, {"test": test, "class_names": NAMES})]:
        data = SplitClasses(source, 3, order_seed=1993, **more).data
        assert (data.class_names, data.class_order, data.labels) == (NAMES, order.tolist(), [0, 1, 2])
        assert data.task_names[0] == f"{NAMES[order[0]]}, {NAMES[order[1]]}" and data.scenario is None
        for split, rows in SPLITS.items():
            for task, group in zip(getattr(data, split), order.reshape(3, 2), strict=True):
                own = np.isin(Y[rows], group)
                assert task.targets.tolist() == Y[rows][own].tolist()
                assert torch.equal(everything(task), (PIXELS[rows][own] - 0.1307) / 0.3081)


def test_a_download_is_checked_and_then_kept(cifar, tmp_path):
    with pytest.raises(CRWNError, match=r"CIFAR100 is missing.*not fetched"):
        SplitClasses("CIFAR100", 2, download=False)
    content = cifar.read_bytes()
    cifar.write_bytes(content[:-10])
    with pytest.raises(CRWNError, match=r"download failed.*corrupted"):
        SplitClasses("CIFAR100", 2)
    cifar.write_bytes(content)
    fetched = SplitClasses("CIFAR100", 2).data
    cifar.unlink()
    assert (fetched.name, fetched.fingerprint) == (
        "Split CIFAR100",
        SplitClasses("CIFAR100", 2).data.fingerprint,
    )


def test_named_classes_keep_their_numbers_though_their_names_are_not_sorted(tmp_path, tiny_root):
    images, labels = torch.from_numpy(X[:20, ..., 0]), torch.arange(20) % 10
    write_mnist(tmp_path, images, labels, images, labels).parent.rename(tmp_path / "FashionMNIST")
    data = SplitClasses("Fashion-MNIST", 5, dataset_root=tmp_path, download=False, duplicates="keep").data
    assert data.class_names == datasets.FashionMNIST.classes and data.task_names[0] == "T-shirt/top, Trouser"
    ours = SplitClasses("MNIST", 5, dataset_root=tiny_root, download=False).data
    assert torch.equal(
        everything(ours.test[4]), everything(crwn.SplitDigits(dataset_root=tiny_root).data.test[4])
    )


def test_files_are_decoded_once_when_their_task_is_first_used(folder, monkeypatch):
    reads, read = [], ImageFiles.read
    monkeypatch.setattr(
        ImageFiles, "read", lambda files, rows, shape: reads.extend(rows) or read(files, rows, shape)
    )
    data = SplitClasses(folder, 3).data
    assert not reads
    with torch.inference_mode():
        first = everything(data.train[1])
    assert torch.equal(everything(data.train[1]), first) and len(reads) == 6


def test_orders_and_a_larger_first_task(folder):
    by_name = SplitClasses(folder, 3, class_order=NAMES[::-1], first_task=4, validation_size=0.3).data
    assert (
        classes(by_name) == [[2, 3, 4, 5], [1], [0]]
        and by_name.task_names[0] == "train, sea, beetle and 1 more"
    )
    assert [len(task) for task in (*by_name.train, *by_name.valid)] == [8, 2, 2, 4, 1, 1]
    assert (
        SplitClasses(folder, 3, class_order=torch.arange(5, -1, -1)).data.class_order == by_name.class_order
    )
    following = SplitClasses(folder, 3, order_seed="seed", seed=7).data
    assert following.class_order == np.random.RandomState(7).permutation(6).tolist()
    assert following.fingerprint != SplitClasses(folder, 3, order_seed="seed", seed=8).data.fingerprint
    assert SplitClasses((X, Y + 1), 2, class_order=range(6, 0, -1)).data.class_order == [5, 4, 3, 2, 1, 0]


def test_a_config_names_a_source_and_an_order(folder, cifar, tmp_path):
    for source, seed in (("CIFAR100", 5), (folder, "seed")):
        data = (
            f"{{name: SplitClasses, source: {source}, n_experiences: 2, scenario: class, order_seed: {seed}}}"
        )
        (tmp_path / "my.yaml").write_text(f"seed: 5\ndata: {data}")
        stream = build_benchmark(complete(read_config(tmp_path / "my.yaml"))).data
        assert (stream.class_order, stream.labels) == (
            np.random.RandomState(5).permutation(6).tolist(),
            [0, 0],
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_experiences": None}, "n_experiences is missing"),
        ({"n_experiences": 7}, "only 6 classes"),
        ({"first_task": 5}, "first_task is 5 of 6"),
        ({"class_order": [0, 1, 2, 3, 4, 4]}, r"lacks \['train'\]"),
        ({"class_order": [*NAMES[:5], "trian"]}, "Did you mean 'train'"),
        ({"class_order": range(6), "order_seed": 1}, "both given"),
        ({"order_seed": "random"}, "order_seed must"),
        ({"order_seed": 2**40}, "order_seed must"),
        ({"scenario": "klass"}, "Did you mean 'class'"),
        ({"scenario": "task", "return_task_id": False}, "return_task_id is false"),
        ({"scenario": "class", "return_task_id": True}, "no task labels"),
        ({"scenario": "domain", "n_experiences": 4}, r"equal numbers.*\[2, 2, 1, 1\]"),
        ({"source": "CIFAR1000"}, "Did you mean 'CIFAR100'"),
    ],
)
def test_a_bad_argument_is_named(folder, options, message):
    with pytest.raises(CRWNError, match=message):
        SplitClasses(**{"source": folder, "n_experiences": 3, **options})


def test_scenarios_on_a_split(folder, tiny_root):
    task, shared, growing = (
        SplitClasses(folder, 3, class_order=[5, 0, 1, 4, 3, 2], scenario=name).data
        for name in ("task", "domain", "class")
    )
    assert (task.labels, shared.labels, growing.labels) == ([0, 1, 2], [0, 0, 0], [0, 0, 0])
    assert (task.scenario, shared.scenario, growing.first(1).scenario) == ("task", "domain", "class")
    assert classes(task) == classes(growing) == [[0, 5], [1, 4], [2, 3]]
    assert shared.class_names == ["train / aquarium_fish / beetle", "apple / sea / bee"]
    assert [each.targets.tolist() for each in shared.test] == [[1, 0], [0, 1], [1, 0]]
    digits = {
        name: crwn.SplitDigits(dataset_root=tiny_root, scenario=name).data
        for name in (None, "task", "domain")
    }
    assert digits["task"].labels == [0, 1, 2, 3, 4] and digits[None].class_order == list(range(10))
    assert torch.equal(digits["domain"].test[3].targets, digits[None].test[3].targets % 2)
    assert len({data.fingerprint for data in digits.values()}) == 3


def test_scenarios_on_tasks_with_the_same_classes(tiny_root):
    for build in (
        functools.partial(crwn.RotationMNIST, 2, dataset_root=tiny_root),
        functools.partial(crwn.PermutedMNIST, 2, dataset_root=tiny_root),
        functools.partial(crwn.DatasetTasks, [(X, Y), (X, Y)]),
    ):
        data, unset = build(scenario="domain").data, build().data
        assert (data.labels, data.scenario, data.fingerprint) == ([0, 1], "domain", unset.fingerprint)
        with pytest.raises(CRWNError, match="all of these have the same"):
            build(scenario="class")


def test_any_images_can_be_rotated(folder):
    for budget in (0, 1):
        data = crwn.RotatedTasks(folder, angles=[0, 30], mean=0, std=1, memory_mb=budget).data
        assert torch.equal(everything(data.test[1]), TF.rotate(PIXELS[18:], 30))
    with pytest.raises(CRWNError, match="only images"):
        crwn.RotatedTasks((X.reshape(24, -1), Y))


def test_a_permutation_moves_whole_pixels_alike_in_every_image_and_split(tiny_root):
    places = torch.arange(20.0).view(1, 1, 4, 5)
    images = (places + torch.tensor([0, 20, 40]).view(1, 3, 1, 1) + torch.arange(4).view(4, 1, 1, 1)) / 64
    pair = (images, [0, 1, 0, 1])
    data = crwn.PermutedTasks(pair, 3, test=pair, mean=0, std=1, channels_last=False, duplicates="keep").data
    orders = [(everything(task)[0, 0] * 64).flatten().long() for task in data.train]
    assert len({tuple(order.tolist()) for order in orders}) == 3
    for order, task in zip(orders, data.test, strict=True):
        assert sorted(order.tolist()) == list(range(20))
        assert torch.equal(everything(task).flatten(2), images.flatten(2)[..., order])
    one, again, other = (crwn.PermutedMNIST(dataset_root=tiny_root, seed=seed).data for seed in (0, 0, 1))
    assert len(one.train) == 10 and one.train[0].kept is one.train[9].kept
    assert torch.equal(everything(one.test[3]), everything(again.test[3]))
    assert (
        not torch.equal(everything(one.test[3]), everything(other.test[3]))
        and one.fingerprint != other.fingerprint
    )
