import io
import os
import shutil
import zipfile
from pathlib import Path

import av
import numpy as np
import open_clip
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.extractors import registry
from framebank.pipeline.decode import stills_by_pillow
from framebank.pipeline.decode.stills_by_pillow import read_image
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.store.store import Store
from tests.archives import counts, errors, extract, numbers, pack, private_cache  # noqa: F401
from tests.buckets import upload
from tests.extractors import checkpoints, parity
from tests.fake_cuda import fake_cuda  # noqa: F401
from tests.pipeline.decode.fake_nvdec import fake_nvdec  # noqa: F401
from tests.videos import numbered, write_colours, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process", "private_cache")


def picture(path, number, size=(64, 48), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(numbered(number, size)).save(path, **options)


def frames(pattern, count):
    """Frame n shows n, and is named n + 1, without padding."""
    for number in range(count):
        picture(pattern.format(number + 1), number)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*.*")}


def ids(*arguments, **options):
    return sorted(source.ids()[0] for source in Sources(arguments, **{"frame_folders": 10} | options))


@pytest.mark.parametrize("options", [{}, {"frames": 4}, {"model": "number-segments"}])
def test_a_frame_folder_gives_the_rows_of_the_same_video(options):
    write_video("video/v.mp4", 25, rate=10)
    frames("frames/v/img_{}.jpg", 25)
    extract("video", "expected", **options), extract("frames", frame_folders=10, **options)
    for expected, found in zip(*(Store(name).feature()["v"][:3] for name in ("expected", "store")), strict=True):
        np.testing.assert_allclose(found, expected)


@pytest.mark.slow
def test_frame_folders_anywhere_and_only_wanted_frames_are_read(here, s3, proxy, monkeypatch):
    frames("set/frames/v/{}.png", 25)
    pack("set/a.tar", files_in("set/frames")), pack("set/a.zip", files_in("set/frames"), zipfile.ZIP_DEFLATED)
    (here / "set/list.csv").write_text("path,id\nframes/v,v\n")
    (here / "set/packed.csv").write_text("path\na.tar::v\n")
    upload("set", s3)
    decoded, decode = [], stills_by_pillow.decode_image
    monkeypatch.setattr(stills_by_pillow, "decode_image", lambda file, _: decoded.append(file) or decode(file))
    names = ["frames", "frames/v", "frames/*/*.png", "a.tar", "a.zip", "list.csv", "packed.csv"]
    proxy.reset()
    for number, source in enumerate(f"{root}/{name}" for root in ("set", s3) for name in names):
        assert counts(extract(source, f"store{number}", frame_folders=10)) == {"extracted": 1}, source
        assert numbers(f"store{number}") == {"v": [5, 15, 22]}, source
        assert counts(extract(source, f"store{number}", frame_folders=10)) == {"unchanged": 1}, source
    assert len(decoded) == 3 * 2 * len(names)
    fetched = {request.path.rpartition("/")[2] for request in proxy.requests if request.method == "GET"}
    assert {name for name in fetched if name.endswith(".png")} == {"6.png", "16.png", "23.png"}


def test_series_gaps_and_mixed_sizes():
    for series in ("img", "flow_x", "flow_y"):
        frames(f"set/tsn/{series}_{{:05}}.jpg", 2)
    frames("set/city/aachen_07_{:06}_leftImg8bit.png", 2)
    for name, size in ((0, (64, 48)), (5, (30, 90)), (100, (200, 20))):
        picture(f"set/gaps/{name}.jpg", name, size)
    picture("set/gaps/cover1.jpg", 9), picture("set/gaps/._1.jpg", 9, format="JPEG")
    assert counts(extract("set", frame_folders=1)) == {"extracted": 5}
    pairs = dict.fromkeys(("city", "tsn/flow_x", "tsn/flow_y", "tsn/img"), [0, 1])  # noqa: RUF024
    assert numbers() == pairs | {"gaps": [0, 5, 100]}
    assert ids("set/*/img_*.jpg") == ids(*Path("set/tsn").glob("img*")) == ["tsn"]
    assert ids("set/gaps", images=True) == ["cover1", "gaps"]
    shard = pack("a.tar", {f"{key}.{end}": key for key in ("k1", "k2") for end in ("0.jpg", "1.jpg", "txt")})
    assert {source.ids()[0]: source.metadata["txt"] for source in Sources(shard, 1)} == {"k1": "k1", "k2": "k2"}
    with pytest.raises(UsageError, match="frames a second"):
        Sources("set", 0)


def test_a_new_rate_or_frame_extracts_again_and_nothing_else_does():
    frames("set/v/{}.bmp", 10)
    extract("set", frame_folders=10)
    assert counts(extract("set", frame_folders=5)) == {"extracted": 1}
    assert numbers() == {"v": [2, 7]}
    picture("set/v/3.bmp", 77)
    assert counts(extract("set", frame_folders=5)) == {"extracted": 1}
    os.remove("set/v/1.bmp")
    assert counts(extract("set", frame_folders=5.0)) == {"extracted": 1}
    shutil.copytree("set", "moved", copy_function=shutil.copy), shutil.rmtree("set")
    assert counts(extract("moved", frame_folders=5)) == {"moved": 1}
    write_video("moved/w.mp4", 1)
    assert counts(extract("moved")) == {"extracted": 1}
    assert numbers() == {"v": [3, 8], "w": [0]}


def test_a_damaged_frame_or_a_cut_archive_fails_only_its_folder(here):
    for name in "abc":
        frames(f"set/{name}/{{}}.png", 3)
    data = pack("a.tar", dict(sorted(files_in("set").items()))).read_bytes()
    (here / "a.tar").write_bytes(data[: data.index(b"b/3.png")])
    assert list(errors(extract("a.tar", "other", frame_folders=1))) == ["*.png::1fps", "a.tar::*"]
    assert numbers("other") == {"a": [0, 1, 2]}
    (here / "set/b/2.png").write_bytes((here / "set/b/2.png").read_bytes()[:80])
    (error,) = errors(extract("set", frame_folders=1)).values()
    assert error.startswith("its frame 2.png: ") and "truncated" in error
    assert list(numbers()) == ["a", "c"]


@pytest.mark.parametrize(
    "options", [{"fps": 5}, {"frames": 8}, {"keyframes": True}, {"model": "number-segments"}, {"decoder": "decord"}]
)
def test_a_still_is_one_row_whatever_the_sampling(options):
    for number, suffix in enumerate(("JPG", "png", "webp", "bmp", "tiff")):
        picture(f"set/{suffix}.{suffix}", number)
    extract("set", images=True, **options)
    copies = 4 if "model" in options else 1
    assert numbers() == {name: [n] * copies for n, name in enumerate(("JPG", "png", "webp", "bmp", "tiff"))}


def test_stills_in_shards_and_buckets_beside_videos_and_animations(s3):
    picture("loose/a.jpg", 1), write_video("loose/a.mp4", 1, first=2)
    first, second = (Image.fromarray(numbered(number, (64, 48))) for number in (3, 4))
    first.save("loose/moving.png", save_all=True, append_images=[second], duration=1000)
    pack("set/a.tar", files_in("loose"))
    for number, source in enumerate(["loose", "set", upload("loose", f"{s3}/loose"), upload("set", f"{s3}/set")]):
        extract(source, f"store{number}", images=True)
        assert numbers(f"store{number}") == {"a": [2], "a.jpg": [1], "moving": [3, 4]}


def test_a_jpeg_without_the_options_is_told_of_them_and_keeps_its_row(here):
    picture("set/a.jpg", 1)
    for source in ("set", "set/*.jpg", pack("a.tar", files_in("set"))):
        with pytest.raises(FramebankError, match=r"no videos found.*\(1 \.jpg\).*`images`.*`frame_folders`"):
            extract(source)
    error = errors(extract("set/a.jpg"))["a.jpg"]
    assert "`images`" in error and "`frame_folders`" in error
    assert counts(extract("set/a.jpg", images=True)) == {"extracted": 1}
    os.utime("set/a.jpg", (1, 1))
    assert counts(extract("set/a.jpg")) == {"unchanged": 1}
    assert numbers() == {"a": [1]}
    (here / "set/b.jpg").write_text("<html>")
    assert "is not a JPEG" in errors(extract("set", images=True))["b.jpg"]


def odd_images(folder):
    """Write one photo as cameras, scanners and editors save it, and return the RGB picture that each file shows."""
    photo, shown = parity.images()[0].resize((320, 240)), {}
    Path(folder).mkdir()
    # How the stored pixels differ from the upright picture, for each of the values in the EXIF standard.
    pixels = np.array(photo)
    turned = np.rot90(pixels)
    stored = [
        pixels,
        pixels[:, ::-1],
        pixels[::-1, ::-1],
        pixels[::-1],
        turned[::-1],
        turned,
        turned[:, ::-1],
        turned[::-1, ::-1],
    ]
    for orientation, values in enumerate(stored, start=1):
        (exif := Image.Exif())[0x0112] = orientation
        name = f"turned{orientation}.{'tiff' if orientation == 8 else 'png'}"
        Image.fromarray(values).save(f"{folder}/{name}", exif=exif)
        shown[name] = photo
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(turned).save(f"{folder}/camera.jpg", exif=exif)
    shown["camera.jpg"] = Image.open(f"{folder}/camera.jpg").rotate(-90, expand=True)
    photo.convert("CMYK").save(f"{folder}/cmyk.jpg")
    shown["cmyk.jpg"] = Image.open(f"{folder}/cmyk.jpg").convert("RGB")
    for name, order in (("deep.png", "<u2"), ("deeper.tif", ">u2")):
        Image.fromarray((np.array(photo.convert("L"), int) * 257).astype(order)).save(f"{folder}/{name}")
        shown[name] = photo.convert("L").convert("RGB")
    see_through, shown["alpha.png"] = photo.convert("RGBA"), photo.copy()
    see_through.paste((0, 0, 0, 0), (0, 0, 150, 240)), shown["alpha.png"].paste("white", (0, 0, 150, 240))
    see_through.save(f"{folder}/alpha.png")
    return shown


def test_odd_images_are_read_as_they_are_shown():
    for name, shown in odd_images("set").items():
        assert np.array_equal(read_image(f"set/{name}", name).permute(1, 2, 0), np.array(shown)), name
    Image.new("F", (4, 4)).save("float.tif")
    with pytest.raises(FramebankError, match=r"float\.tif: .*range is unknown"):
        read_image("float.tif", "float.tif")


@pytest.mark.weights
def test_a_stills_row_is_the_models_own_and_the_same_image_finds_it():
    shown = {name: image for name, image in odd_images("set").items() if name[0] in "ac" or name == "deep.png"}
    shown["alpha.png"].resize((12000, 6000), Image.Resampling.BILINEAR).save("set/large.jpg")
    shown["large.jpg"] = Image.open("set/large.jpg")
    extract([f"set/{name}" for name in shown], images=True, model="clip-vit-b32")
    path = registry.resolve("clip-vit-b32").path
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", str(path))
    with torch.no_grad():
        expected = model.eval().encode_image(torch.stack([transform(image) for image in shown.values()]))
    feature = Store("store").feature()
    rows = np.concatenate([feature[name.partition(".")[0]].features for name in shown])
    parity.assert_close(torch.from_numpy(rows), expected, 0.999)
    (hit,) = framebank.search(None, "store", image="set/deep.png", top=1)
    assert (hit.video, hit.score) == ("deep", pytest.approx(1, abs=1e-3))


@pytest.mark.slow
def test_thumbnails_playback_matching_clips_and_captions_from_the_stored_path(here, s3):
    for number, colour in enumerate(("red", "blue", "red")):
        (here / "set/frames").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (65, 48 + number), colour).save(f"set/frames/{number}.jpg")
    Image.new("RGB", (65, 49), "blue").save("set/still.png")
    packed = {f"packed-{name}": data for name, data in files_in("set").items()}
    pack("set/a.zip", packed | {"member.mp4": write_colours("a.mp4", "red", "blue", "red").read_bytes()})
    checkpoints.blip_captioner(here / "blip"), checkpoints.tokenizer(here / "blip")
    durations = {"frames": 3, "packed-frames": 3, "still": 1, "packed-still": 1, "member": 3}
    for store, source in {"local": "set", "remote": upload("set", s3)}.items():
        extract(source, store, model="colour", frame_folders=1, images=True)
        with TestClient(framebank.create_app(store), "http://localhost") as client:
            for video, duration in durations.items():
                thumbnail = Image.open(io.BytesIO(client.get(f"/api/thumbnail?video={video}&time=1.5").content))
                assert np.argmax(thumbnail.getpixel((5, 5))) == 2
                assert client.get(f"/api/playback?video={video}").json()["duration"] == duration
                for route in ("clip", "piece.ts"):
                    with av.open(io.BytesIO(client.get(f"/api/{route}?video={video}&number=0").content)) as clip:
                        assert clip.duration / av.time_base == pytest.approx(duration, abs=0.15)
        assert {hit.video for hit in framebank.search("blue", store, match="colour")} == set(durations)
        framebank.locate("blue", store, ids=["still"], clip=f"{store}.mp4")
        assert (here / f"{store}.mp4").stat().st_size
        assert framebank.caption(store, f"{store}.jsonl", model="blip=blip") == (5, [])
    assert (here / "local.jsonl").read_text() == (here / "remote.jsonl").read_text()


@pytest.mark.slow
def test_beside_a_gpu_images_go_to_the_cpus_lanes(fake_cuda, fake_nvdec):  # noqa: F811
    frames("set/v/{}.png", 2), picture("set/still.jpg", 7)
    report = extract(pack("a.tar", files_in("set")), device="cuda:0", frame_folders=1, images=True)
    assert (numbers(), report.cpu_fallbacks) == ({"still": [7], "v": [0, 1]}, {"images": 2})
