"""From files to tiles: against transformers' processors, and against what the files were made from."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps, PngImagePlugin
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from llmc.runtime.frontend.images.decoding import MAX_BYTES, ImageSource
from llmc.runtime.frontend.images.tiling import Tiler
from llmc.runtime.messages.request import RequestError
from llmc.vision import EncoderArchitecture, Tiling, Vision
from tests.vision_models import picture, saved, url

SIDE = 28
RAW = {"do_rescale": False, "do_normalize": False}
sizes = st.tuples(st.integers(1, 300), st.integers(1, 300))
quick = settings(max_examples=60, derandomize=True, deadline=None)


def tiler(**tiling):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_layers": 1, "num_heads": 1, "merge": 1, "patch_size": 14}
    colours = {"mean": (0, 0, 0), "deviation": (1, 1, 1)}
    encoder = EncoderArchitecture(tile_size=SIDE, activation="gelu", projector="mlp", **shape, **colours)
    return Tiler(Vision(encoder=encoder, tiling=Tiling(token="#", closing=".", **tiling)))


def assert_same_tiles(ours, image, theirs):
    tiles = np.stack([np.frombuffer(tile, np.uint8).reshape(SIDE, SIDE, 3) for tile in ours.cut(image)])
    np.testing.assert_array_equal(tiles.transpose(0, 3, 1, 2), np.asarray(theirs))
    assert ours.markup(ours.grid(image.size)).count("####") == ours.count(ours.grid(image.size)) == len(tiles)


@quick
@given(sizes, st.sampled_from([(1, 1), (1, 6), (1, 12), (3, 12)]))
@example((39, 39), (1, 12))  # on either side of the area at which a square takes more tiles
@example((40, 40), (1, 12))
def test_internvl_tiles_are_the_references(size, counts):
    image, (least, most) = picture(0, size), counts
    processor = GotOcr2ImageProcessorPil(size={"height": SIDE, "width": SIDE}, min_patches=least, max_patches=most)
    theirs = processor(image, crop_to_patches=True, **RAW)["pixel_values"]
    assert_same_tiles(tiler(grid="closest_ratio", resample=3, min_tiles=least, max_tiles=most), image, theirs)


@quick
@given(sizes, st.sampled_from([SIDE, 100, 4 * SIDE]), st.booleans())
@example((300, 1), 4 * SIDE, True)
def test_idefics3_tiles_are_the_references(size, longest, split):
    image = picture(0, size)
    processor = Idefics3ImageProcessorPil(size={"longest_edge": longest}, max_image_size={"longest_edge": SIDE})
    theirs = processor(image, do_image_splitting=split, **RAW)["pixel_values"][0]
    ours = tiler(grid="longest_edge", resample=1, longest_edge=longest, max_tiles=16 if split else 1)
    assert_same_tiles(ours, image, theirs)


def decoded(data):
    image = ImageSource(url(data), "it").decode()
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


FLAT = Image.fromarray(np.uint8([[[255, 0, 0], [0, 0, 255]], [[0, 255, 0], [128, 128, 128]]])).resize((64, 48), 0)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "PNG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "MPO", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),  # a phone's JPEG
        ("CMYK", "JPEG", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("P", "PNG", {}),
        ("P", "GIF", {"save_all": True, "append_images": [Image.new("P", (64, 48))]}),
        ("L", "JPEG", {}),
        ("L", "PNG", {}),
    ],
)
def test_colours_survive_every_format(mode, format, options):
    image = FLAT.quantize(4) if mode == "P" else FLAT.convert(mode)
    expected = np.asarray(image.convert("RGB") if mode == "L" else FLAT)
    assert np.abs(decoded(saved(image, format, **options)) - expected)[12::24, 16::32].max() <= 3


def test_sixteen_bits_are_scaled_and_not_clipped():
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    np.testing.assert_array_equal(decoded(saved(Image.fromarray(levels * 257))), np.dstack([levels] * 3))
    row = b"\0" + np.array([0x1234, 0x8000, 0xFFFF], ">u2").tobytes()
    assert decoded(png(1, 1, 16, zlib.compress(row))).tolist() == [[[0x12, 0x80, 0xFF]]]


@pytest.mark.parametrize("scale", [1, 257])
def test_an_array_of_integers_may_hold_eight_bits_or_sixteen(scale):
    levels = np.arange(256, dtype=np.int32).reshape(16, 16)
    np.testing.assert_array_equal(ImageSource(Image.fromarray(levels * scale), "it").decode(), np.dstack([levels] * 3))


def test_an_editors_notes_do_not_spoil_a_png():
    notes, exif, history = PngImagePlugin.PngInfo(), Image.Exif(), "<rdf:li>edit</rdf:li>" * 100_000
    exif[274] = 6
    notes.add_itxt("XML:com.adobe.xmp", history, zip=True)
    notes.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n", zip=True)
    notes.add_text("Raw profile type xmp", history, zip=True)
    data = saved(FLAT, pnginfo=notes, icc_profile=bytes(2 << 20))
    np.testing.assert_array_equal(decoded(data), np.rot90(FLAT, -1))


def test_what_is_transparent_becomes_white():
    rgba = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 128]]]))
    for data in (saved(rgba), saved(rgba, "WEBP", lossless=True)):
        assert decoded(data).tolist() == [[[255, 255, 255], [0, 0, 0], [255, 127, 127]]]
    assert decoded(saved(rgba.convert("LA")))[0, :2].tolist() == [[255] * 3, [0] * 3]
    palette = FLAT.quantize(4)
    for format in ("GIF", "PNG"):
        corners = decoded(saved(palette, format, transparency=palette.getpixel((0, 0))))[0, [0, -1]]
        assert corners.tolist() == [[255, 255, 255], [0, 0, 255]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_it_upright(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        data = saved(FLAT, format, exif=exif)
        np.testing.assert_array_equal(decoded(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert decoded(data).shape[:2] == ((64, 48) if orientation > 4 else (48, 64))
        twice = ImageSource(
            ImageSource(Image.open(io.BytesIO(data)), "it").decode(), "it"
        ).decode()  # as `llmc chat` does
        np.testing.assert_array_equal(twice, decoded(data))


def png(width, height, bits=8, pixels=b""):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: url(png(9000, 9000)), "9000 by 9000 pixels"),
        (lambda: url(png(40000, 1)), "32,768 a side"),
        (lambda: url(png(100000, 100000)), "too many pixels"),
        (lambda: url(saved(FLAT) + bytes(MAX_BYTES)), "20 MiB"),
        (lambda: url(saved(FLAT, "TIFF")), "not a PNG, JPEG, WebP or GIF"),
        (lambda: url(b""), "not a PNG, JPEG, WebP or GIF"),
        (lambda: "data:image/png;base64,é*", "not valid base64"),
        (lambda: "data:image/png,abc", "not in base64"),
        (lambda: None, "has no URL"),
    ],
)
def test_refusals_come_before_decoding(monkeypatch, make, words):
    source = make()
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(RequestError, match=words):
        ImageSource(source, "it")


def test_base64_is_read_as_encoders_write_it():
    header, _, payload = url(picture(0, (20, 20))).partition(",")
    broken_in_lines = "\r\n".join(payload[start : start + 76] for start in range(0, len(payload), 76))
    for text in (broken_in_lines, payload.replace("+", "-").replace("/", "_").rstrip("="), payload.replace("+", "%2B")):
        assert ImageSource(f"{header},{text}", "it").decode().tobytes() == picture(0, (20, 20)).tobytes()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_an_image_or_a_refusal(format):
    whole, random = saved(picture(0, (40, 30)), format), np.random.default_rng(0)
    with pytest.raises(RequestError, match="cut short"):
        decoded(whole[: len(whole) * 3 // 4])
    for _ in range(100):
        data = bytearray(whole)
        data[random.integers(200)] = random.integers(256)
        try:
            assert decoded(bytes(data)).ndim == 3
        except RequestError as error:
            assert error.status == 400
