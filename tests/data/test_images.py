import re
import struct
import threading
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data import images
from crwn_avalanche.data.images import find_files, natural_key, read_image
from crwn_avalanche.data.preprocessing import Preprocessing, as_floats, conform
from crwn_avalanche.data.sources.files import Entry, ImageFiles

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def planes(values):
    return torch.from_numpy(np.atleast_3d(values).copy()).permute(2, 0, 1).float() / 255


def through_file(image, path, **options):
    image.save(path, **options)
    return read_image(path)


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.webp", "a.tiff", "a.PNG", "é b.tif"])
@pytest.mark.parametrize("values", [GREY, COLOUR], ids=["grey", "colour"])
def test_lossless_formats_give_the_exact_pixels(tmp_path, name, values):
    read = through_file(Image.fromarray(values), tmp_path / name, lossless=True)
    expected = planes(values)
    assert torch.equal(conform(read[None], expected.shape, name)[0], expected)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg(tmp_path, mode):
    read = through_file(Image.new("RGB", (8, 8), (200, 100, 50)).convert(mode), tmp_path / "a.JPG")
    assert torch.allclose(read.mean((1, 2)) * 255, torch.tensor([200.0, 100, 50]), atol=3)


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<i4")]
)
def test_16_bits_are_scaled_and_not_clipped(tmp_path, name, dtype):
    deep = (GREY.astype(np.uint16) * 257).astype(dtype)
    assert torch.equal(through_file(Image.fromarray(deep), tmp_path / name), planes(GREY))


def test_palettes_give_their_colours(tmp_path):
    image = Image.fromarray(COLOUR).quantize(256)
    assert torch.equal(through_file(image, tmp_path / "colour.png"), planes(COLOUR))
    assert torch.equal(through_file(Image.fromarray(GREY).convert("P"), tmp_path / "grey.png"), planes(GREY))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_parts_are_white(tmp_path, mode):
    values = np.zeros((2, 2, 4), np.uint8)
    values[0, :, 3] = 255
    read = through_file(Image.fromarray(values).convert(mode), tmp_path / "a.png")
    assert read[0].tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tiff", "a.jpg"])
def test_exif_rotation_is_undone(tmp_path, name):
    upright = np.zeros((16, 32, 3), np.uint8)
    upright[:8, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    read = through_file(Image.fromarray(np.rot90(upright)), tmp_path / name, exif=exif, lossless=True)
    assert torch.allclose(read, planes(upright), atol=0.05)


@pytest.mark.parametrize("tag", range(1, 9))
@pytest.mark.parametrize(
    "values", [GREY, COLOUR, GREY.astype(np.uint16) * 257], ids=["grey", "colour", "deep"]
)
def test_every_orientation_of_a_tiff_is_undone(tmp_path, tag, values):
    stored = Image.fromarray(COLOUR if values.ndim == 3 else GREY)
    stored.getexif()[274] = tag
    upright = planes(np.array(ImageOps.exif_transpose(stored)))
    for compression in (None, "tiff_lzw"):
        read = through_file(
            Image.fromarray(values), tmp_path / "a.tif", tiffinfo={274: tag}, compression=compression
        )
        assert torch.equal(read, upright)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("side", [6, 300])
@pytest.mark.parametrize("shape", [None, (1, 4, 5)])
def test_kept_and_threaded_reading_give_what_each_file_holds(tmp_path, name, side, shape):
    paths = [tmp_path / f"{number}{name}" for number in range(3)]
    for number, path in enumerate(paths):
        Image.fromarray(COLOUR + number).resize((side, side)).save(path)
    files = ImageFiles([Entry(str(path), 0) for path in paths], "a", budget=2**20)
    assert (files.threaded, files.decoded is None) == (side == 300, side == 300)
    shape = shape or files.shape
    expected = torch.cat([conform(read_image(paths[row])[None], shape, "a") for row in (2, 0, 2)])
    assert torch.equal(as_floats(files.read(np.array([2, 0, 2]), shape)), expected)


def test_large_images_are_decoded_side_by_side(tmp_path, monkeypatch):
    Image.fromarray(COLOUR).resize((300, 300)).save(tmp_path / "a.jpg")
    files = ImageFiles([Entry(str(tmp_path / "a.jpg"), 0)] * 2, "a")
    both = threading.Barrier(2, timeout=60)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(images, "read_image", lambda path, content: torch.full((3, 1, 1), float(both.wait())))
    assert sorted(files.read(np.arange(2), (3, 1, 1))[:, 0, 0, 0].tolist()) == [0, 1]


def test_every_still_format_is_found_and_read(tmp_path):
    names = ["a.jp2", "a.pcx", "a.sgi", "a.tga", "no suffix"]
    for name in names:
        Image.fromarray(COLOUR).save(tmp_path / name, None if "." in name else "PNG")
    assert [path.name for path in find_files(tmp_path)] == names
    assert all(torch.equal(read_image(tmp_path / name), planes(COLOUR)) for name in names)


@pytest.mark.skipif(".avif" not in Image.registered_extensions(), reason="this Pillow has no AVIF")
def test_avif(tmp_path):
    read = through_file(Image.new("RGB", (8, 8), (200, 100, 50)), tmp_path / "a.avif")
    assert torch.allclose(read.mean((1, 2)) * 255, torch.tensor([200.0, 100, 50]), atol=3)


@pytest.mark.parametrize(
    ("bits", "photometric", "content", "expected"),
    [(12, 1, b"\xff\xf0\x00", [1, 0]), (16, 0, b"\xff\xff\0\0", [0, 1])],
    ids=["12 bits", "zero is white"],
)
def test_a_tiff_says_what_white_is(tmp_path, bits, photometric, content, expected):
    tags = {256: 2, 257: 1, 258: bits, 262: photometric, 273: 8, 279: len(content)}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I4sH", 12, content, len(tags))
    (tmp_path / "a.tif").write_bytes(header + directory + bytes(4))
    assert read_image(tmp_path / "a.tif").flatten().tolist() == expected


def claim_size(path, side):
    Image.fromarray(GREY).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def cut_off(path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), dtype=np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:1500])


def two_pages(path):
    Image.fromarray(GREY).save(path, save_all=True, append_images=[Image.fromarray(255 - GREY)])


def white_on_nothing(path):
    Image.fromarray(np.stack([np.full_like(GREY, 255), GREY], -1)).save(path)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.png", lambda path: None, "does not exist"),
        ("a.png", lambda path: path.touch(), "is empty"),
        ("a.png", lambda path: path.write_text("<html>404</html>"), "Pillow does not read"),
        ("a.png", lambda path: Image.fromarray(GREY).save(path, "EPS"), "Pillow does not read"),
        ("a.png", cut_off, "truncated"),
        ("a.jpg", cut_off, "truncated"),
        ("a.png", lambda path: claim_size(path, 9_000), "limit of 64,000,000 pixels"),
        ("a.png", lambda path: claim_size(path, 90_000), "limit of 64,000,000 pixels"),
        ("a.tif", two_pages, "several frames"),
        ("a.tif", lambda path: Image.fromarray(GREY.astype(np.float32)).save(path), "what white is"),
        ("a.png", white_on_nothing, "blank"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(CRWNError, match=f"{re.escape(str(tmp_path / name))}.*{cause}"):
        read_image(tmp_path / name)


def test_clutter_is_ignored_and_other_files_are_reported(tmp_path):
    (tmp_path / "__MACOSX").mkdir()
    (tmp_path / "empty").mkdir()
    for name in ["10.png", "9.JPG", ".DS_Store", "Thumbs.db", "._9.JPG", "__MACOSX/a.png", "n.txt", ".b.png"]:
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match=r"kind: \.b\.png, empty, n\.txt$"):
        assert [path.name for path in find_files(tmp_path)] == ["9.JPG", "10.png"]


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "again").symlink_to(tmp_path)
    with pytest.raises(CRWNError, match="link to a folder that contains it"):
        find_files(tmp_path)


def test_natural_order():
    names = ["-10", "-2", "0.25", "0.5", "3", "20", "apple", "Banana", "task2", "task10"]
    assert sorted(names[::2] + names[1::2], key=natural_key) == names


def test_resizing_agrees_with_pillow():
    values = np.random.default_rng(0).random((50, 31), dtype=np.float32)
    expected = np.array(Image.fromarray(values).resize((12, 9), Image.Resampling.BILINEAR))
    assert np.allclose(
        conform(torch.from_numpy(values)[None, None], (1, 9, 12), "a")[0, 0], expected, atol=1e-5
    )


def test_preprocessing_by_channel_survives_json():
    preprocessing = Preprocessing((3, 1, 1), (0.0, 0.5, 1.0), (1.0, 0.5, 0.25))
    normalised = Preprocessing.from_json(preprocessing.to_json()).normalise(torch.full((1, 3, 1, 1), 0.75))
    assert normalised.flatten().tolist() == [0.75, 0.5, -1.0]
    assert preprocessing.restore(normalised).unique().tolist() == [0.75]
