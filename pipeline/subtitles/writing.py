"""Writing records as SRT, WebVTT or plain text, in which a record's text stays text."""

import html
import re
from collections.abc import Iterable

from framebank.pipeline.store.format.entries import Record

TEXT_FORMATS = ("srt", "vtt", "txt")
_CONTROL_OR_SPACE = re.compile(r"[\x00-\x20\x7f-\x9f\u2028\u2029]+")
# SRT has no escapes. A word joiner, which is invisible, keeps a player from taking these for markup or for times.
_SRT_MARKUP = re.compile(r"<(?=/?[A-Za-z])|\{(?=\\|[A-Za-z]:)|\\(?=[Nnh])|--(?=>)")


def formatted(records: Iterable[Record], format: str) -> str:
    """Return a file with a cue, or a line, for each record."""
    cues = [(record, text) for record in records if (text := _CONTROL_OR_SPACE.sub(" ", record.text).strip())]
    if format == "txt":
        return "".join(f"{text}\n" for _, text in cues)
    if format == "vtt":
        return "WEBVTT\n\n" + "".join(f"{_span(cue, '.')}\n{html.escape(text, quote=False)}\n\n" for cue, text in cues)
    inert = ((cue, _SRT_MARKUP.sub("\\g<0>\u2060", text)) for cue, text in cues)
    return "".join(f"{number}\n{_span(cue, ',')}\n{text}\n\n" for number, (cue, text) in enumerate(inert, 1))


def _span(record: Record, decimal_mark: str) -> str:
    first = round(record.start * 1000)
    # A cue must end after it begins, and that of a still has no length.
    return " --> ".join(_clock(time, decimal_mark) for time in (first, max(round(record.end * 1000), first + 1)))


def _clock(milliseconds: int, decimal_mark: str) -> str:
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{decimal_mark}{rest % 1000:03}"
