import html
import random
import re
import time

import pysubs2
import pytest

from framebank.errors import VideoError
from framebank.pipeline.sources.subtitle_names import language_of, tags_in
from framebank.pipeline.store.format.entries import Record
from framebank.pipeline.subtitles.cues import distinct_records
from framebank.pipeline.subtitles.files import decoded, parsed
from framebank.pipeline.subtitles.writing import formatted
from tests.videos import SHARED, needs_shared

DATA = SHARED / "data/subtitles"
ASS = "[Script Info]\n[Events]\nFormat: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"


def srt(*texts, seconds=2):
    clock = "00:{:02}:{:02},000".format
    times = [clock(*divmod(n * seconds, 60)) for n in range(len(texts) + 1)]
    return "".join(f"{n + 1}\n{times[n]} --> {times[n + 1]}\n{text}\n\n" for n, text in enumerate(texts))


def cues(text):
    return [record[:3] for record in parsed(text).records()]


def texts(text):
    return [cue[2] for cue in cues(text)]


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ('<font color="red"><B>bold</B></font> and<br/>more', "bold and more"),
        ("a < b and c > d, I <3 you, a <b or c> d, <laughs>", None),
        ("AT&T &copy R&regional, C:\\home {aside} A --> B", None),
        ("10:00 - 11:00", None),
        ("&lt;i&gt; &amp;amp; caf&eacute;&nbsp;&#233;&lrm;", "<i> &amp; café é"),
        ("<v.loud Mary Ann>Hi <c.red.bg>the<00:01.500>re</c> <lang fr>oui", "Hi there oui"),
        ("<ruby>漢<rt>かん</rt>字<rt>じ</ruby>を", "漢字を"),
        ("{\\an8}{Y:i}up\\Nthere <x>on</x><!-- a note -->", "up there on"),
        ("first\n\nsecond", "first second"),
        ("\x1b[32mgreen\x1b[0m", "green"),
        ("42", None),
    ],
)
def test_markup_goes_and_words_stay(written, plain):
    for header in ("", "WEBVTT\n\n"):
        assert texts(header + srt(written, "end")) == [plain or written, "end"]


def test_ass_gives_what_is_shown_once():
    events = [
        "Dialogue: 0,0:00:01.00,0:00:02.50,A,,0,0,0,,{\\pos(1,2)\\k5}One, {a note}two\\Nthree\\h\\{4\\}",
        "Dialogue: 1,0:00:01.00,0:00:02.50,B,,0,0,0,,{\\blur3}One, two\\Nthree \\{4\\}",
        "Comment: 0,0:00:02.00,0:00:03.00,A,,0,0,0,,not shown",
        "Dialogue: 0,0:00:03.00,0:00:04.00,A,,0,0,0,,{\\p1}m 0 0 l 9 9{\\pos(1,1)} l 3 3{\\p0}after",
        *(f"Dialogue: 0,0:00:05.{n:02},0:00:05.{n + 4:02},A,,0,0,0,,{{\\frz{n}}}sign" for n in range(0, 40, 4)),
    ]
    assert cues(ASS + "\n".join(events)) == [(1, 2.5, "One, two three {4}"), (3, 4, "after"), (5, 5.4, "sign")]
    assert cues("[Events]\nFormat: End, Start, Text\nDialogue: 0:00:02.00,0:00:01.00,a, b") == [(1, 2, "a, b")]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\r\r\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("\n", " \n"),
        lambda text: text.replace("\n\n", "\n"),
        lambda text: re.sub(r"(?m)^\d\n", "", text),
        lambda text: text.replace(",000", ".0").replace(" --> ", "->"),
        lambda text: f"A title\n\n{text.strip()}",
        lambda text: "WEBVTT\n\nNOTE a --> b\n\n" + re.sub(r"(?m)^\d\n", "NOTE\nnot said\n\nname\n", text),
    ],
)
def test_layouts_give_the_same_cues(change):
    expected = [(0, 2, "one two"), (2, 4, "1984"), (4, 6, "in 2001")]
    assert cues(change(srt("one\ntwo", "1984", "in\n2001"))) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (srt("a", "b").replace("00:00:02,000 -->", "00:00:0x,000 -->"), "line 6 has times"),
        (srt("a", "b").replace("--> 00:00:04,000", "--> 00:"), "line 6 has times"),
        (srt("a", "b").replace("00:00:02,000 --> 00:00:04,000\n", ""), "line 5 begins a cue that has no times"),
        (srt("a", "b").replace("00:00:00,000 --> 00:00:02,000\n", ""), "line 1 begins a cue that has no times"),
        ("<html>404</html>", "no cue"),
        ("WEBVTT\n\nwords without times", "no cue"),
        (ASS + "Dialogue: 0,0:00:01.00,cut", "line 4 is no event"),
        (srt("word " * 3000), "more than 10,000 characters"),
    ],
)
def test_what_cannot_be_read_is_refused(text, cause):
    with pytest.raises(VideoError, match=cause):
        parsed(text)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("WEBVTT\nKind: chapters\n\n" + srt("Intro"), "chapters"),
        ("WEBVTT\n\nChapter 1\n00:00.000 --> 00:01.000\nIntro", "chapters"),
        ("WEBVTT\n\n" + srt("/a/sprite.jpg#xywh=0,0,160,90", "b.png"), "thumbnails"),
        ("WEBVTT\n\n" + srt('{\n  "x": 1\n}'), "metadata"),
        ("WEBVTT\n\n" + srt("Chapter 1", "photo.jpg"), ""),
    ],
)
def test_what_is_not_speech_is_known(text, holds):
    assert parsed(text).holds == holds


@pytest.mark.parametrize("window", [2, 3, 4])
def test_roll_up_captions_give_each_line_once(window):
    chance = random.Random(window)
    lines = [f"line {n}" for n in range(30)]
    for at in chance.sample(range(3, 30, 3), 4):
        lines[at] = lines[at - 1]
    shown = ["\n".join(lines[max(0, n + 1 - window) : n + 1]) for n in range(len(lines))]
    assert cues(srt(*shown)) == [(2 * n, 2 * n + 2, line) for n, line in enumerate(lines)]


def test_captions_that_grow_by_words_give_whole_lines():
    shown = ["we", "we are", "we are live\nand", "we are live\nand well", "and well\ntoday"]
    assert texts(srt(*shown)) == ["we are live", "and well", "today"]


@pytest.mark.parametrize(
    "shown", [("No.", "No.", "No. No."), ("go\ngo", "go\ngo"), ("a", "b\nrefrain", "refrain\nc", "d", "e")]
)
def test_real_repeats_stay(shown):
    assert texts(srt(*shown)) == [text.replace("\n", " ") for text in shown]


def test_repeated_tracks_are_stored_once_but_translations_are_whole():
    def track(name, language, *shown):
        made = parsed(srt(*shown))
        made.name, made.language = name, language
        return made

    tracks = [track("srt", "", "OK", "Bob", "yes"), track("en.vtt", "en", "OK", "Bob", "yes")]
    tracks += [track("#2", "en", "OK", "Bob", "yes!"), track("fr.srt", "fr", "OK", "Bob", "oui")]
    found = sorted((record.track, record.text) for record in distinct_records(tracks))
    whole = [(name, text) for name, last in (("en.vtt", "yes"), ("fr.srt", "oui")) for text in ("Bob", "OK", last)]
    assert found == [("#2", "yes!"), *whole]


def test_what_is_written_is_read_back():
    records = [Record(1, 2.5, "a <i>b</i> &c; {\\an8} \\N"), Record(3, 4, "00:00:01,000 --> 00:00:02,000")]
    assert cues(formatted(records[:1], "srt")) == [records[0][:3]]
    assert cues(formatted(records[1:], "vtt")) == [records[1][:3]]


def test_only_a_mark_or_the_option_gives_an_encoding():
    for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert decoded("\ufeffé".encode(name), "cp1251") == "é"
    assert decoded("é".encode(), "cp1251") == "é"
    assert decoded("я".encode("cp1251"), "cp1251") == "я"
    assert decoded("ab".encode("utf-16-le"), "utf-16-le") == "ab"
    for data, encoding in ((b"\xe9", None), (b"a\0b\0", None), (b"\x81", "cp1252"), (b"\xef\xbb\xbf\xe9", "cp1252")):
        with pytest.raises(VideoError, match="UTF-8"):
            decoded(data, encoding)


@pytest.mark.parametrize(
    "unit", ["<", "<a ", "<a", "{", "{\\", "&", "1", "1:", " ", "\n", "<rt>", "<!--", "a/", "\n1\n"]
)
def test_no_pattern_is_quadratic(unit):
    began = time.thread_time()
    for text in (srt(unit * 60_000), f"{ASS}Dialogue: 0,0:00:01.00,0:00:02.00,,,,,,,{unit * 60_000}"):
        try:
            parsed(text).records()
        except VideoError as error:
            assert "limit" in str(error)
    assert time.thread_time() - began < 2


@pytest.mark.parametrize(
    ("words", "language"),
    [
        *[("en", "en"), ("pt-BR", "pt-BR"), ("pt_br", "pt-BR"), ("eng.forced", "en"), ("English", "en"), ("ger", "de")],
        *[("Français", "fr"), ("zh-Hans", "zh-Hans"), ("es-419", "es-419"), ("en.hi", "en"), ("sdh", ""), ("iw", "he")],
        *[("en-orig", "en"), ("en.cc", "en"), ("captions_ja", "ja"), ("de.fr", "de"), ("new", ""), ("", "")],
    ],
)
def test_a_name_gives_a_language(words, language):
    assert tags_in(words).language == language


def test_a_tag_gives_a_language():
    assert list(map(language_of, ("fre", "und", "en-us", "", "chi", "<b>"))) == ["fr", "", "en-US", "", "zh", ""]


def words_of(texts):
    return re.findall(r"\w+", " ".join(texts))


def oracle(path):
    """The cues by pysubs2, after cutting out of WebVTT what it takes for text."""
    data = path.read_bytes()
    marks = {b"\xff\xfe\0\0": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16", b"": "utf-8-sig"}
    encoding = "cp1252" if "1252" in path.name else next(marks[mark] for mark in marks if data.startswith(mark))
    text = path.read_text(encoding)
    if path.suffix in (".vtt", ".srt"):
        text = re.sub(r"(?m)^NOTE.*(\n.+)*|^(second caption|Chapter \d|Slide \d)$|<[\d:.]+>", "", text).replace(
            "00.02:32", "00:02:32"
        )
        text = re.sub(r"(?m)^(\d\d:\d\d:\d\d) ", r"\1.000 ", text)
        text = re.sub(r"(?<![\d:])(\d\d:\d\d\.\d{3})", r"00:\1", text)
    events = pysubs2.SSAFile.from_string(text, "srt" if path.suffix == ".vtt" else path.suffix[1:])
    found = [(event.start / 1000, html.unescape(event.plaintext)) for event in events if event.plaintext.strip()]
    distinct = {}
    for start, text in found:
        distinct.setdefault((round(start, 1), text), (start, text))
    return sorted(distinct.values(), key=lambda cue: cue[0])


@needs_shared
@pytest.mark.filterwarnings("ignore:Failed to parse")
def test_real_files_give_the_cues_that_another_parser_finds():
    differing = {"youtube_dl.vtt", "capability_tester.srt", "manifesto.vtt"}
    paths = [path for path in DATA.rglob("*") if path.suffix in (".srt", ".vtt", ".ass", ".ssa")]
    assert len(paths) > 45
    for path in (path for path in paths if path.name not in differing):
        found, expected = cues(decoded(path.read_bytes(), "cp1252")), oracle(path)
        assert [cue[0] for cue in found] == pytest.approx([cue[0] for cue in expected]), path
        assert words_of(cue[2] for cue in found) == words_of(cue[1] for cue in expected), path


@needs_shared
def test_youtubes_captions_are_those_of_the_clean_file():
    rolling, clean = cues((DATA / "videogrep/manifesto.vtt").read_text()), oracle(DATA / "videogrep/manifesto.srt")
    assert [(start, text) for start, _, text in rolling] == clean
    assert sum(len(text.split()) for _, text in clean) == 206
    assert texts((DATA / "webvtt-py/youtube_dl.vtt").read_text()) == ["yeah", "what", "this will happen is I'm telling"]


def test_a_cues_number_is_no_text_after_a_deleted_cue_and_empty_line():
    timed = "00:00:0{0},000 --> 00:00:0{0},900\n".format
    assert texts(f"1\n{timed(1)}First\n3\n{timed(2)}In\n1984\n{timed(3)}Last") == ["First", "In 1984", "Last"]
