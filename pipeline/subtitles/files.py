"""Reading SRT, WebVTT and ASS files. A cue that cannot be read refuses its file, and names its line.

The libraries do not: FFmpeg gives no cue and no error for some valid WebVTT, and pysubs2 puts a broken cue, like
WebVTT's notes and cue names, into the text of the cue before.
"""

import codecs
import itertools
import re
from collections.abc import Iterator

from framebank.errors import VideoError
from framebank.pipeline.sources.subtitle_names import NOT_SPEECH, language_of
from framebank.pipeline.subtitles.cues import Track
from framebank.pipeline.subtitles.markup import WORD_TIME, plain_ass_lines, plain_lines
from framebank.spelling import option

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_TIME = r"(-?)(?:(\d{1,4})[:.])?(\d{1,3}):(\d{1,2})(?:[.,](\d{1,9})|:(\d{3}))?"
_ONE_TIME = re.compile(_TIME)
_TIMING = re.compile(rf"\s*+{_TIME}\s*+(?:-{{1,3}} ?>|[\u2013\u2014]>|\u2192)\s*+{_TIME}(?:\s|$)")
_BROKEN_TIMING = re.compile(
    r"\s*+(?:[\w:.,-]{0,9}\d[:.,]\s?\d[\w:.,\s]{0,20}-{1,3} ?>|-->\s*+\d++:|\d++:\d\d:\d\d[.,]\d{3}\W)"
)
_MOST_SKIPPED_NUMBERS = 20
_NUMBER = re.compile(r"\s*+\d{1,9}\s*+")
_NOT_A_CUE = re.compile(r"(?:NOTE|WEBVTT)(?:\s|$)|(?:STYLE|REGION)\s*+$")
_CHAPTER_NAME = re.compile(r"(?:chapter|slide)[\s_-]*+\d++", re.IGNORECASE)
_PICTURE = re.compile(r"\S+\.(?:jpe?g|png|webp|avif|gif)(?:[?#]|$)|\S+#xywh=|data:image/", re.IGNORECASE)
_JSON = re.compile(r'\[?\s*+\{\s*+"')
_ASS_FIELDS = ["layer", "start", "end", "style", "name", "marginl", "marginr", "marginv", "effect", "text"]


def decoded(data: bytes, encoding: str | None) -> str:
    """Decode by the byte-order mark, or as UTF-8, or else in the encoding that the user has given."""
    marked = [name for name, marks in _MARKS.items() if data.startswith(marks)]
    for name in marked[:1] or filter(None, ("utf-8", encoding)):
        try:
            # UTF-16 without a mark can be valid UTF-8, in which every other character is NUL.
            if "\0" not in (text := data.decode(name).rstrip("\0\x1a")):
                return text.replace("\ufeff", "")
        except UnicodeError:
            continue
    if not marked and b"\0" in data.rstrip(b"\0"):
        advice = f"if it is UTF-16 without a byte-order mark, give {option('subtitle_encoding', 'utf-16-le')}"
        raise VideoError(f"it has NUL bytes, so it is damaged or is not UTF-8; {advice}")
    if marked:
        raise VideoError(f"it is not valid {marked[0].upper()}, which its byte-order mark says that it is")
    if encoding:
        raise VideoError(f"it is neither UTF-8 nor {encoding}, which {option('subtitle_encoding')} gives")
    raise VideoError(f"it is not UTF-8; give its encoding, as in {option('subtitle_encoding', 'windows-1252')}")


def parsed(text: str) -> Track:
    """Return the cues of a file in any of the three formats, whose extensions people mix up."""
    lines = re.split(r"\r\r?\n|[\r\n]", text)
    is_vtt = text.lstrip().startswith("WEBVTT")
    if not is_vtt and any(line.strip().lower() == "[events]" for line in lines if "[" in line):
        return _of_ass(lines)
    return _of_blocks(lines, is_vtt)


def _seconds(sign: str, hours: str | None, minutes: str, seconds: str, *fractions: str | None) -> float:
    whole = int(hours or 0) * 3600 + int(minutes) * 60 + int(seconds)
    return float(f"{sign}{whole}.{next(filter(None, fractions), 0)}")


def _unreadable(lines: list[str], at: int, what: str) -> VideoError:
    return VideoError(f"line {at + 1} {what}: {lines[at].strip()[:80]!r}")


def _of_ass(lines: list[str]) -> Track:
    track, fields = Track(), _ASS_FIELDS
    for at, line in enumerate(lines):
        key, _, value = line.partition(":")
        key = key.strip().lower()
        if key == "format" and {"start", "end", "text"} <= set(names := "".join(value.lower().split()).split(",")):
            fields = names
        elif key == "dialogue":
            values = value.split(",", len(fields) - 1)
            event = dict(zip(fields, values, strict=True)) if len(values) == len(fields) else {}
            start, end = (_ONE_TIME.fullmatch(event.get(name, "").strip()) for name in ("start", "end"))
            if not (start and end):
                raise _unreadable(lines, at, "is no event that can be read")
            track.add(_seconds(*start.groups()), _seconds(*end.groups()), plain_ass_lines(event["text"]))
    return track


def _of_blocks(lines: list[str], is_vtt: bool) -> Track:
    """Read SRT or WebVTT. Cues are found by their times, since numbers and empty lines are often missing or extra."""
    track, all_are_chapters, is_timed = Track(), True, False
    blocks = _blocks(lines, is_vtt)
    before = next(blocks)[2]
    for timing, name, text_lines in blocks:
        assert timing
        times, text, is_timed = timing.groups(), "\n".join(text_lines), True
        track.add(_seconds(*times[:6]), _seconds(*times[6:]), plain_lines(text))
        track.has_word_times = track.has_word_times or bool(WORD_TIME.search(text))
        all_are_chapters = all_are_chapters and bool(_CHAPTER_NAME.fullmatch(name))
    if not is_timed and any(map(str.strip, before)):
        raise VideoError("it has text, but no cue of SRT, WebVTT or ASS")
    if is_vtt:
        header = itertools.takewhile(str.strip, itertools.dropwhile(lambda line: not line.strip(), lines))
        values = {key.lower(): value.strip() for key, _, value in (line.partition(":") for line in header)}
        track.language = language_of(values.get("language", "")[:100])
        track.holds = NOT_SPEECH.get(
            values.get("kind", "").lower(), "chapters" if is_timed and all_are_chapters else ""
        )
    track.holds = track.holds or other_content(track)
    return track


def other_content(track: Track) -> str:
    """Return what a track's cues hold, if they show that it is not speech."""
    for holds, pattern in (("thumbnails", _PICTURE), ("metadata", _JSON)):
        if track.cues and all(pattern.match(" ".join(cue.lines)) for cue in track.cues):
            return holds
    return ""


def _blocks(lines: list[str], is_vtt: bool) -> Iterator[tuple[re.Match[str] | None, str, list[str]]]:
    """Yield each cue's times, name and lines, after the lines before the first cue, which have no times."""
    timing, name, first, number = None, "", 0, None
    for at, line in enumerate(lines):
        if found := _TIMING.match(line):
            name_at = _name_before(lines, first, at, is_vtt, number)
            yield timing, name, _text_in(lines, first, name_at, is_vtt, number)
            timing, name, first = found, lines[name_at].strip() if name_at < at else "", at + 1
            number = int(name) if _NUMBER.fullmatch(name) else None
        elif _BROKEN_TIMING.match(line) and not (timing and at == first):  # a cue's text may be a time
            raise _unreadable(lines, at, "has times that cannot be read")
    yield timing, name, _text_in(lines, first, len(lines), is_vtt, number)


def _name_before(lines: list[str], first: int, timing_at: int, is_vtt: bool, last_number: int | None) -> int:
    """Return where the number or name of the cue with times at `timing_at` is, or `timing_at` if it has none."""
    at = next((at for at in range(timing_at - 1, first - 1, -1) if lines[at].strip()), None)
    if at is None:
        return timing_at
    is_adjacent = at == timing_at - 1
    # In YouTube's captions a line with one space comes between the times and the text.
    begins_block = at == 0 or not (lines[at - 1] if at == first + 1 else lines[at - 1].strip())
    if _NUMBER.fullmatch(lines[at]):
        is_next = int(lines[at]) == (last_number or 0) + 1 and (last_number is not None or first == 0)
        # Deleting cues by hand leaves gaps in the numbers, but the line after the times is text.
        is_soon = last_number is not None and at > first and 0 < int(lines[at]) - last_number <= _MOST_SKIPPED_NUMBERS
        is_name = (begins_block or is_next or is_soon) if is_adjacent else (begins_block and is_next)
    else:
        is_name = is_vtt and is_adjacent and begins_block and not _NOT_A_CUE.match(lines[at])
    return at if is_name else timing_at


def _text_in(lines: list[str], first: int, stop: int, is_vtt: bool, number: int | None) -> list[str]:
    """Return the text in a range of lines that follows the times of the cue with this number, or begins the file."""
    text, is_comment, next_number = [], False, str((number or 0) + 1) if number is not None or first == 0 else None
    for at in range(first, stop):
        if at == 0 or not lines[at - 1].strip():
            is_comment = is_vtt and bool(_NOT_A_CUE.match(lines[at].lstrip()))
            if lines[at].strip() == next_number and (first == 0 or at > first + 1):
                raise _unreadable(lines, at, "begins a cue that has no times")
        if not is_comment:
            text.append(lines[at])
    return text
