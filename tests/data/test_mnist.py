import functools
import gzip
import hashlib
import http.server
import shutil
import threading

import pytest
import torch
import torchvision.transforms.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from support import idx_bytes
from torchvision import datasets

from crwn_avalanche import AugmentMNIST, CRWNError, RotationMNIST, SplitDigits
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.data.mnist import SAMPLE, read_mnist
from crwn_avalanche.data.sources.idx import FILES
from crwn_avalanche.data.splitters import augment
from crwn_avalanche.data.splitters.rotation import rotate

IMAGES = torch.rand(20, 28, 24, generator=generator(0))
ROWS = torch.arange(20)


def test_every_rotation_is_torchvisions(tiny_root):
    images = read_mnist(tiny_root)[0].images[:20, None].float() / 255
    tasks = RotationMNIST(dataset_root=tiny_root).data.train
    assert len(tasks) == 36
    for t, task in enumerate(tasks):
        assert torch.equal(task.inputs(ROWS), TF.normalize(TF.rotate(images, 10 * t), [0.1307], [0.3081]))


@given(st.floats(-720, 720))
def test_any_angle_and_shape(angle):
    assert torch.equal(rotate(IMAGES, ROWS, angle=angle), TF.rotate(IMAGES, angle))


def test_augmentations_are_torchvisions():
    def check(cls, reference):
        transform = cls(*IMAGES.shape, seed=3)
        settings = transform.settings.tensor
        assert len(settings.unique(dim=0)) > 15
        expected = torch.cat([reference(transform, i, IMAGES[i : i + 1], settings[i]) for i in range(20)])
        torch.testing.assert_close(transform(IMAGES, ROWS), expected, atol=1e-4, rtol=0)

    def deviation(kernel):
        return float((0.5 / (kernel[2] / kernel[1]).log()).sqrt())

    def perspective(transform, i, image, _):
        return TF.perspective(image, *(points[i].tolist() for points in transform.corners(generator(3))))

    check(augment.Blur, lambda _, i, image, kernel: TF.gaussian_blur(image, 5, deviation(kernel)))
    check(augment.Perspective, perspective)
    check(augment.Erase, lambda _, i, image, box: TF.erase(image, *box.long().tolist(), 0))
    check(
        augment.ResizedCrop, lambda _, i, image, box: TF.resized_crop(image, *box.long().tolist(), [28, 24])
    )


def test_augmented_images_depend_on_the_seed_alone(tiny_root):
    first, again, other = (AugmentMNIST(dataset_root=tiny_root, seed=seed).data.train for seed in (0, 0, 1))
    for t in range(8):
        assert torch.equal(first[t].inputs(ROWS), torch.stack([again[t][i][0] for i in range(20)]))
        assert torch.equal(first[t].inputs(ROWS), other[t].inputs(ROWS)) == (t not in (3, 4, 5, 7))
    plain = first[0].inputs(ROWS)
    assert torch.equal(first[1].inputs(ROWS), TF.hflip(plain))
    assert torch.equal(first[2].inputs(ROWS), TF.vflip(plain))
    torch.testing.assert_close((first[6].inputs(ROWS) + plain) * 0.3081 + 2 * 0.1307, torch.ones_like(plain))


def test_validation_is_stratified_and_keeps_task_labels():
    benchmark = RotationMNIST(3, sample=True, validation_size=0.1)
    train, valid = benchmark.train_stream[2], benchmark.valid_stream[2]
    assert train.dataset.targets.count == dict.fromkeys(range(10), 540)
    assert valid.dataset.targets.count == dict.fromkeys(range(10), 60)
    assert valid.task_labels == [2] and valid.dataset[0][2] == 2
    both = [
        tasks[0].inputs(torch.arange(len(tasks[0]))) for tasks in (benchmark.data.train, benchmark.data.valid)
    ]
    assert len(torch.cat(both).flatten(1).unique(dim=0)) == 6000


def test_task_labels_by_default_and_the_files_own_order(tiny_root):
    stream = RotationMNIST(3, dataset_root=tiny_root).train_stream
    assert [(e.task_label, e.task_name) for e in stream] == [(0, "0°"), (1, "10°"), (2, "20°")]
    assert list(stream[-1].dataset.targets) == read_mnist(tiny_root)[0].labels.tolist()
    assert stream[-1].current_experience == 2


def test_split_digits(tiny_root):
    second = SplitDigits(dataset_root=tiny_root, class_order=range(9, -1, -1)).train_stream[1]
    assert (second.task_label, second.classes_in_this_experience, second.previous_classes) == (
        0,
        [6, 7],
        [8, 9],
    )


def test_the_sample_is_small_and_comes_from_mnist(mnist_root):
    assert sum(path.stat().st_size for path in SAMPLE.iterdir()) < 1_500_000
    for part, whole in zip(read_mnist(SAMPLE), read_mnist(mnist_root), strict=True):
        assert torch.equal(
            part.images[part.labels == 7], whole.images[whole.labels == 7][: len(part.labels) // 10]
        )


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (FILES[0], lambda content: content[:-1], "cut off"),
        (FILES[0], lambda content: gzip.compress(content)[:-50], "cut off"),
        (FILES[0], lambda content: b"", "cut off"),
        (FILES[2], lambda content: b"<html>" + content, "not an IDX file"),
        (FILES[1], lambda content: content[:-1] + b"\x0a", "label 10, out of range"),
        (FILES[3], lambda content: idx_bytes(torch.zeros(5)), "5 labels"),
        (FILES[3], lambda content: idx_bytes(torch.zeros(0)), "empty"),
    ],
)
def test_a_damaged_file_is_named(tiny_root, tmp_path, name, damage, cause):
    path = shutil.copytree(tiny_root, tmp_path / "data") / "MNIST" / "raw" / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CRWNError, match=f"{name}.*{cause}"):
        read_mnist(tmp_path / "data")


class Mirror(http.server.BaseHTTPRequestHandler):
    def __init__(self, files, *args):
        self.files = files
        super().__init__(*args)

    def do_GET(self):
        content, sent = self.files[self.path[1:]]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:sent])

    def do_HEAD(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args):
        pass


def test_download_with_an_interruption_and_a_wrong_file(tiny_root, tmp_path, monkeypatch):
    contents = {name: (tiny_root / "MNIST" / "raw" / name).read_bytes() for name in FILES}
    files = {f"{name}.gz": (gzip.compress(content), None) for name, content in contents.items()}
    checksums = [(name, hashlib.md5(content).hexdigest()) for name, (content, _) in files.items()]
    monkeypatch.setattr(datasets.MNIST, "resources", checksums)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Mirror, files)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("CRWN_MNIST_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("CRWN_CACHE", str(tmp_path))
        key = f"{FILES[2]}.gz"
        good = files[key]
        try:
            for files[key] in ((good[0], 100), (gzip.compress(b"x"), None)):
                with pytest.raises(CRWNError, match=f"download failed.*{key}.*{FILES[0]}.*{tmp_path}"):
                    read_mnist(None)
                assert not any(path.is_file() for path in tmp_path.rglob("*"))
            files[key] = good
            assert all(map(torch.equal, read_mnist(None)[0], read_mnist(tiny_root)[0]))
        finally:
            server.shutdown()
    assert len(read_mnist(None)[1].labels) == 129  # now from the cache
