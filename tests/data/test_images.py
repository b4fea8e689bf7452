import re
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.images import find_files, natural_key, read_image
from crwn_avalanche.data.preprocessing import Preprocessing, conform
from crwn_avalanche.data.sources.files import ImageFiles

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


@pytest.mark.parametrize("values", [GREY, COLOUR, np.sort(COLOUR, 1)], ids=["grey", "colour", "smooth"])
def test_the_short_cut_for_plain_pngs_gives_what_the_long_way_does(tmp_path, values):
    path, rows = tmp_path / "a.png", np.arange(1)
    expected = through_file(Image.fromarray(values), path)[None]
    files = ImageFiles([(str(path), 0)], "a")
    quick = files.read(rows, files.shape)
    assert quick.dtype == torch.uint8 and torch.equal(quick.float() / 255, expected)
    content = path.read_bytes()
    path.write_bytes(content[:41] + b"??" + content[43:])
    with pytest.raises(CRWNError, match=r"a\.png"):
        files.read(rows, files.shape)
    Image.fromarray(values).save(path, transparency=values[0, 0].item() if values.ndim == 2 else (0, 0, 0))
    assert ImageFiles([(str(path), 0)], "a").byte_shape is None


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
        ("a.png", lambda path: path.write_text("<html>404</html>"), "not a PNG"),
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
