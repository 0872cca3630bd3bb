"""A still gives the picture that a viewer shows, whatever its name, format and metadata."""

import struct
import subprocess
import warnings
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from framebank.errors import FramebankError, VideoError
from framebank.pipeline.decode import stills_by_pillow
from framebank.pipeline.decode.opening import open_video, timeline_of
from framebank.pipeline.decode.stills_by_pillow import StillTimeline, read_image
from framebank.pipeline.playback.snapshots import pictures_at
from tests.archives import errors, extract, numbers, pack
from tests.videos import needs_ffmpeg, numbered

pytestmark = pytest.mark.usefixtures("here")

pillow_heif.register_heif_opener()

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def halves(left, right, mode="RGB"):
    image = Image.new(mode, (64, 48), left)
    image.paste(right, (32, 0, 64, 48))
    return image


def assert_shows(path, expected):
    with open_video(path) as video:
        assert isinstance(timeline_of(video), StillTimeline)
    ((_, picture),) = pictures_at(path, [0])
    pixels, expected = picture.pixels.permute(1, 2, 0).numpy(), np.array(expected.convert("RGB"), int)
    assert pixels.shape == expected.shape and np.abs(pixels - expected).mean() < 4


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *[("a.avif", "AVIF"), ("a.jpg", "AVIF"), ("a", "PNG"), ("a.gif", "PNG"), ("a.heic", "WEBP"), ("a.x", "TIFF")],
        *[("a.jp2", "JPEG2000"), ("a.qoi", "QOI"), ("a.sgi", "SGI"), ("a.dds", "DDS"), ("a.ico", "ICO")],
    ],
)
def test_transparency_is_on_white_under_any_name(name, kind):
    halves((*BLUE, 0), (*RED, 128), "RGBA").save(name, kind, sizes=[(64, 48)])
    assert_shows(name, halves(WHITE, (255, 127, 127)))


@pytest.mark.parametrize("orientation", [2, 3, 5, 6, 7, 8])
@pytest.mark.parametrize("kind", ["AVIF", "HEIF", "PNG", "WEBP", "TIFF"])
def test_a_still_and_its_transparency_are_turned_alike(kind, orientation):
    stored, shown = halves((*BLUE, 0), (*RED, 255), "RGBA"), halves(WHITE, RED)
    stored.paste((*BLUE, 255), (0, 0, 64, 16)), shown.paste(BLUE, (0, 0, 64, 16))
    (exif := Image.Exif())[0x0112] = orientation
    stored.save("a.data", kind, exif=exif.tobytes(), lossless=True, subsampling="4:4:4")
    turn = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
    assert_shows("a.data", shown.transpose(Image.Transpose[turn[orientation]]))


def test_transparency_is_turned_with_the_colours_where_only_they_say_so():
    """libavif wrote that before version 1.4."""
    (exif := Image.Exif())[0x0112] = 6
    halves((*BLUE, 0), (*RED, 255), "RGBA").save("a.avif", exif=exif, subsampling="4:4:4")
    data = bytearray(Path("a.avif").read_bytes())
    # The box ends with the last property of the alpha's item, which is the rotation. 0 stands for none.
    box = data.index(b"ipma") - 4
    data[box + int.from_bytes(data[box : box + 4]) - 1] = 0
    Path("a.avif").write_bytes(data)
    assert_shows("a.avif", halves(WHITE, RED).transpose(Image.Transpose.ROTATE_270))


@pytest.mark.parametrize("name", ["a.mpo", "a.jpg", "a"])
def test_a_stereo_photo_is_its_first_picture(name):
    halves(RED, WHITE).save(name, "MPO", save_all=True, append_images=[halves(BLUE, BLUE)])
    assert_shows(name, halves(RED, WHITE))


@pytest.mark.usefixtures("in_process")
def test_pictures_back_to_back_stay_a_video_and_one_alone_is_one_row():
    with open("camera.raw", "wb") as file:
        for number in range(3):
            Image.fromarray(numbered(number, (64, 48))).save(file, "JPEG")
    Image.fromarray(numbered(7, (64, 48))).save("still.ppm")
    extract(["camera.raw", "still.ppm"], frames=3)
    assert numbers() == {"camera": [0, 1, 2], "still": [7]}


def test_odd_metadata_costs_no_picture():
    image = halves(RED, BLUE)
    tags = struct.pack("<HHHI4sHHI4s4x", 2, 274, 3, 1, b"\3", 282, 2, 3, b"72")
    for suffix in ("jpg", "png", "webp"):
        image.save(f"turned.{suffix}", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
        assert_shows(f"turned.{suffix}", halves(BLUE, RED))
        for unreadable in (tags, b"II*\0", b"II*\0\xff\xff\xff\x7f"):
            image.save(f"odd.{suffix}", exif=b"Exif\0\0" + unreadable)
            assert_shows(f"odd.{suffix}", image)
    (notes := PngImagePlugin.PngInfo()).add_text("history", "edit " * 1_000_000, zip=True)
    notes.add_text("Raw profile type exif", "\nexif\n3\nnot hexadecimal")
    image.save("history.png", pnginfo=notes, icc_profile=bytes(2 << 20))
    assert_shows("history.png", image)


def write_tiff(path, bits, white_is_zero, data):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: int(not white_is_zero), 273: 8, 278: 1, 279: len(data)}
    directory = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    Path(path).write_bytes(b"II*\0\x0c\0\0\0" + data.ljust(4) + struct.pack("<H", len(tags)) + directory + bytes(4))


def write_png(path, bits, colour_type, row, transparent, size=(2, 1)):
    chunks = {b"IHDR": struct.pack(">IIBB3x", *size, bits, colour_type), b"tRNS": transparent}
    chunks |= {b"IDAT": zlib.compress(b"\0" + row), b"IEND": b""}
    packed = (
        len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4) for kind, data in chunks.items()
    )
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(packed))


def test_samples_of_any_depth_keep_their_brightness_and_transparency():
    write_tiff("12.tif", 12, False, bytes.fromhex("fff400"))
    write_tiff("inverse.tif", 16, True, struct.pack("<HH", 0, 0xBFFF))
    write_png("grey16.png", 16, 0, bytes.fromhex("1234 4000"), bytes.fromhex("1234"))
    write_png("colour16.png", 16, 2, bytes.fromhex("1234" * 3 + "4000" * 3), bytes.fromhex("1234" * 3))
    for name in ("12.tif", "inverse.tif", "grey16.png", "colour16.png"):
        assert_shows(name, Image.fromarray(np.uint8([[255, 64]])))
    write_png("grey4.png", 4, 0, bytes.fromhex("24"), bytes.fromhex("0002"))
    assert_shows("grey4.png", Image.fromarray(np.uint8([[255, 68]])))


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.dpx", "a.png", "a.tif"])
def test_deep_colour_with_transparency(name):
    halves((*BLUE, 0), (*RED, 255), "RGBA").save("in.png")
    subprocess.run(["ffmpeg", "-v", "error", "-i", "in.png", "-pix_fmt", "rgba64be", name], check=True)
    assert_shows(name, halves(WHITE, RED))


def test_a_preview_is_not_taken_for_the_photo():
    preview, photo = halves(BLUE, BLUE), halves(RED, WHITE)
    photo.encoderinfo = {"tiffinfo": {254: 0}}
    preview.save("scan.tif", tiffinfo={254: 1}, save_all=True, append_images=[photo])
    assert_shows("scan.tif", photo)
    preview.save("raw.nef", "TIFF", tiffinfo={254: 1})
    with pytest.raises(VideoError, match=r"raw\.nef: only its preview"):
        list(pictures_at("raw.nef", [0]))


@pytest.mark.parametrize("name", ["a.heic", "a.HIF", "a", "a.mp4"])
def test_a_phones_photo_of_tiles_is_whole_and_upright(name):
    (exif := Image.Exif())[0x0112] = 6
    photo = halves(RED, BLUE).resize((256, 192))
    photo.save(name, "HEIF", tile_size=64, exif=exif.tobytes())
    assert b"grid" in Path(name).read_bytes()
    assert_shows(name, photo.transpose(Image.Transpose.ROTATE_270))
    assert read_image(name, name).shape == (3, 256, 192)


@pytest.mark.usefixtures("in_process")
def test_photos_in_a_folder_or_an_archive_need_the_option_and_named_ones_do_not(here):
    (here / "set").mkdir()
    for number, (name, kind) in enumerate({"a.heic": "HEIF", "b.avif": "AVIF", "c.heic": "JPEG"}.items()):
        Image.fromarray(numbered(number, (64, 48))).save(f"set/{name}", kind, quality=95)
    pack("set/more.zip", {"d.heif": (here / "set/a.heic").read_bytes()})
    with pytest.raises(FramebankError, match="takes each image as an item"):
        extract("set")
    extract("set/b.avif", "named")
    assert numbers("named") == {"b": [1]}
    (here / "set/cut.heic").write_bytes((here / "set/a.heic").read_bytes()[:-20])
    assert list(errors(extract("set", images=True))) == ["cut.heic"]
    assert numbers() == {"a": [0], "b": [1], "c": [2], "d": [0]}


@needs_ffmpeg
@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_a_still_in_hdr_is_tone_mapped_as_a_video_is(transfer):
    halves((150, 110, 90), (60, 80, 120)).save("in.png")
    tags = ["-color_trc", transfer, "-color_primaries", "bt2020", "-colorspace", "bt2020nc"]
    for name in ("a.avif", "a.mkv"):
        options = ["-pix_fmt", "yuv444p10le", "-c:v", "libaom-av1", "-cpu-used", "8", "-crf", "0", *tags]
        subprocess.run(["ffmpeg", "-v", "error", "-i", "in.png", *options, name], check=True)
    ((_, frame),) = pictures_at("a.mkv", [0])
    shown = frame.pixels.permute(1, 2, 0).numpy()
    assert np.abs(shown.astype(int) - Image.open("a.avif")).mean() > 8
    assert_shows("a.avif", Image.fromarray(shown))


@pytest.mark.parametrize(
    ("name", "size", "decoded"),
    [
        ("phone.jpg", (12000, 9000), (3000, 2250)),
        ("panorama.jpg", (17000, 200), (17000, 200)),
        pytest.param("odd.jpg", (16385, 4000), (16385, 4000), marks=pytest.mark.slow),
    ],
)
def test_a_large_photo_is_read_without_a_warning_and_keeps_its_shape(name, size, decoded):
    halves(0, 255, "L").resize(size, Image.Resampling.NEAREST).save(name)
    with warnings.catch_warnings(action="error"):
        pixels = read_image(name, name)
    assert pixels.shape[:0:-1] == decoded
    assert pixels[0, -1, [0, decoded[0] // 2 - 9, decoded[0] // 2 + 9, -1]].tolist() == [0, 0, 255, 255]


@pytest.mark.usefixtures("in_process")
def test_a_panorama_gets_its_row_where_shots_are_found():
    Image.new("L", (17000, 200)).save("panorama.jpg")
    assert extract("panorama.jpg", images=True, shots="auto").extracted == 1


def test_an_image_that_is_converted_in_bands_is_whole(monkeypatch):
    monkeypatch.setattr(stills_by_pillow, "BAND_PIXELS", 64 * 5)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8))
    image.save("a.png", transparency=7)
    assert np.array_equal(read_image("a.png", "a")[1], np.where(np.array(image) == 7, 255, image))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(16385, 16384), (65536, 1), (60000, 60000)])
def test_an_image_past_the_limit_is_refused_by_its_header(size):
    write_png("a.png", 8, 0, b"", b"\0\0", size)
    with pytest.raises(FramebankError, match=r"a\.png: the picture is .* 268,435,456 pixels and 65,535 a side"):
        read_image("a.png", "a.png")
