"""The ids and sidecars of members whose names have dots, or are not UTF-8."""

import zipfile
from pathlib import Path

import pytest

from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.kinds import source_at
from tests.archives import pack, private_cache  # noqa: F401

pytestmark = pytest.mark.usefixtures("here", "private_cache")


def described(*arguments, **options):
    return {source.ids()[0]: source.metadata for source in Sources(arguments, **options)}


@pytest.mark.parametrize("has_captions", [True, False])
@pytest.mark.parametrize(
    "stems",
    [
        ["aaa_60.0_210.0", "bbb_60.0_210.0", "ccc_210.0_360.0"],
        ["2023.03.05", "2024.03.05"],
        ["Mr. Bean", "Mrs. Bean", "Alien.Final.Cut", "Brazil.Final.Cut", "a.1080p", "b.1080p"],
        ["d.d/clip1", "d.d/clip1.5", "d.d/clip1.5.2", "d.d/clip2.5"],
        ["..and then", "...and then"],
    ],
)
def test_dots_that_mark_no_field_give_the_ids_of_a_folder(stems, has_captions):
    members = {f"{stem}.mp4": "" for stem in stems} | {f"{stem}.txt": stem for stem in stems if has_captions}
    expected = {stem: {"txt": stem} if has_captions else None for stem in stems}
    assert described(pack("a.tar", members)) == expected
    assert described(*(f"a.tar::{stem}.mp4" for stem in stems)) == expected


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ("1.video.mp4 2.video.mp4", {"1": None, "2": None}),
        ("a.final.mp4 a.final.cls b.final.mp4", {"a.final": {"cls": "a.final.cls"}, "b": None}),
        ("a_1.5.video.mp4 a_1.5.cls a_1.mp4", {"a_1.5": {"cls": "a_1.5.cls"}, "a_1": None}),
        ("clip1.mp4 clip1.cls clip1.5.mp4", {"clip1": {"cls": "clip1.cls"}, "clip1.5": None}),
        ("k.0.mp4 k.1.mp4 k.cls", {"k.0": {"cls": "k.cls"}, "k.1": {"cls": "k.cls"}}),
        ("k.mp4 k.depth.mp4 k.cls", {"k": {"cls": "k.cls"}, "k.depth": {"cls": "k.cls"}}),
        ("k.frames.#.jpg k.cls", {"k": {"cls": "k.cls"}}),
        ("k.frames.#.jpg l.frames.#.jpg", {"k": None, "l": None}),
        ("d/k.img_#.jpg d/k.cls d/l.img_#.jpg d/l.cls", {"d/k": {"cls": "d/k.cls"}, "d/l": {"cls": "d/l.cls"}}),
        ("k.rgb.#.jpg k.depth.#.png k.cls", {"k.rgb": {"cls": "k.cls"}, "k.depth": {"cls": "k.cls"}}),
        ("k.#.rgb.jpg k.cls l.#.rgb.jpg", {"k": {"cls": "k.cls"}, "l_rgb": None}),
        ("k_1.5.frames.#.jpg k_1.5.cls", {"k_1.5": {"cls": "k_1.5.cls"}}),
        ("k.mp4 k.frames.#.jpg k.cls", {"k": {"cls": "k.cls"}, "k.frames": {"cls": "k.cls"}}),
        ("v/shot.beauty.#.png w/shot.beauty.#.png v.cls", {"v": {"cls": "v.cls"}, "w": None}),
    ],
)
def test_a_sidecar_describes_its_own_sample_and_no_other(members, expected):
    names = {name.replace("#", frame) for name in members.split() for frame in "012"}
    assert described(pack("a.tar", {name: name for name in names}), frame_folders=1) == expected


def pack_in(code_page, path, members):
    """Write a zip as Windows does, with names in its code page and no flag for UTF-8."""

    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(code_page), self.flag_bits

    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(Unflagged(name), data)
    return Path(path)


@pytest.mark.parametrize("separator", ["/", "\\"])
@pytest.mark.parametrize(
    ("code_page", "stems"),
    [
        ("cp932", ["発表会", "ソファ", "予定表", "動画/能力テスト", "予定表/会議"]),
        ("gbk", ["会议记录", "北京旅游", "视频/第一集", "视频/白晝"]),
        ("cp950", ["許功蓋", "成功", "影片/台北旅遊", "會議記錄"]),
        ("cp949", ["동영상/서울여행", "고양이", "회의"]),
        ("cp866", ["видео/отпуск", "интервью", "кошка"]),
        ("cp437", ["café/größe", "Mädchen", "vidéo"]),
    ],
)
def test_no_name_in_a_code_page_is_lost_or_split(code_page, stems, separator, caplog):
    members = {f"{stem}.{end}".replace("/", separator): stem for stem in stems for end in ("mp4", "txt")}
    path = pack_in(code_page, "é.zip", members)
    found = described(path)
    typed = {name.encode("cp437").decode(code_page).replace("\\", "/"): columns for name, columns in found.items()}
    assert typed == {stem: {"txt": stem} for stem in stems}
    assert "é.zip: its names are not UTF-8" in caplog.text
    for source in Sources(path):
        assert source_at(source.path).open().read().decode() == found[source.ids()[0]]["txt"]


def test_frame_folders_in_a_code_page():
    stems = ["予定表", "発表会の動画"]
    members = {f"{stem}/{end}": "" for stem in stems for end in ("1.jpg", "2.jpg")} | {"予定表.txt": "plan"}
    found = described(pack_in("cp932", "a.zip", members), frame_folders=1)
    assert {name.encode("cp437").decode("cp932"): columns for name, columns in found.items()} == {
        stems[0]: {"txt": "plan"},
        stems[1]: None,
    }


def test_a_sentence_s_dot_takes_no_other_file_for_a_sidecar():
    assert described(pack("a.tar", {"Dr. Who.mp4": "", "Dr.txt": "a list of doctors"})) == {"Dr. Who": None}
