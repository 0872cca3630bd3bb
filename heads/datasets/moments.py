"""Reading annotated moments, whose known defects are repaired and counted, and other systems' predictions of them."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from framebank.errors import FramebankError
from framebank.pipeline.formats.tables import TableRow, line_error, read_json, read_lines, read_table
from framebank.pipeline.store.feature import Feature, some_of
from framebank.spelling import option

log = logging.getLogger("framebank")

Span = tuple[float, float]

_COLUMNS = {
    "video": ("videoid", "video", "vid", "id", "filename", "file"),
    "text": ("sentence", "query", "caption", "text", "description"),
    "start": ("clippedstart", "start", "starttime", "startsec", "startseconds", "begin", "from"),
    "end": ("clippedend", "end", "endtime", "endsec", "endseconds", "stop", "to"),
    "duration": ("duration", "durationsec", "length"),
    "windows": ("relevantwindows",),
    "key": ("qid", "sampleid", "queryid"),
}
_PREDICTION_COLUMNS = {
    "key": ("qid", "sampleid", "queryid", "id"),
    "spans": ("predrelevantwindows", "windows", "spans"),
}
_DIDEMO_CHUNK_SECONDS = 5


class Moment(NamedTuple):
    """A sentence, with the spans of a video that it describes."""

    video: str
    text: str
    spans: list[Span]
    """Starts and ends in seconds. A prediction that matches any of them is right."""
    duration: float | None = None
    key: str = ""
    """The query's id in a file of predictions."""


def read_moments(path: Path, subset: str | None = None) -> list[Moment]:
    """Read the moments of Charades-STA, TACoS, DiDeMo, YouCookII, ActivityNet Captions, QVHighlights, or a table.

    `subset` chooses `training` or `validation` where one file holds both, as YouCookII's does.
    """
    if path.suffix.lower() == ".json":
        try:
            moments = list(_from_json(path, read_json(path), subset))
        except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
            raise FramebankError(f"{path}: is not in a known layout of moments: {cause}") from error
    elif path.suffix.lower() == ".txt" and any("##" in line for line in read_lines(path)):
        moments = list(_charades(path))
    else:
        moments = [_from_record(record) for record in read_table(path, _COLUMNS, ["video", "text"])]
    if not moments:
        raise FramebankError(f"{path}: holds no moments")
    return moments


def _from_record(record: TableRow, duration: float | None = None) -> Moment:
    """Read a moment from a table's row. `duration` is used if the row gives none."""
    windows = record.values.get("windows")
    try:
        spans = [_span(window) for window in windows] if windows else [(record.seconds("start"), record.seconds("end"))]
    except (TypeError, ValueError):
        raise record.error("its relevant_windows are not pairs of seconds") from None
    if any(None in span for span in spans):
        raise record.error("it has no start and end")
    duration = record.seconds("duration") or duration
    return Moment(record.required("video"), record.required("text"), spans, duration, record.text("key"))  # type: ignore[arg-type]


def _span(pair: Any, seconds_per_unit: float = 1) -> Span:
    """Turn a pair of numbers into a start and an end in seconds."""
    start, end = (float(time) * seconds_per_unit for time in pair)
    if not math.isfinite(start + end):
        raise ValueError(f"{pair} is not a span")
    return start, end


def _charades(path: Path) -> Iterator[Moment]:
    """Read Charades-STA's lines, with the durations from Charades's tables if those lie beside the file."""
    tables = (
        read_table(table_path, _COLUMNS, ["video", "duration"]) for table_path in path.parent.glob("Charades_v1_*.csv")
    )
    durations = {record.text("video"): record.seconds("duration") for table in tables for record in table}
    is_past_preamble = False
    for number, line in enumerate(read_lines(path), start=1):
        video_and_times, separator, text = line.partition("##")
        if separator and len(video_and_times.split()) == 3:
            is_past_preamble = True
            values = dict(zip(("video", "start", "end"), video_and_times.split(), strict=True))
            yield _from_record(TableRow(path, number, values | {"text": text}), durations.get(values["video"]))
        elif separator or (is_past_preamble and line.strip()):
            raise line_error(path, number, "it is not `VIDEO START END##SENTENCE`")


def _from_json(path: Path, content: Any, subset: str | None) -> Iterator[Moment]:
    """Read DiDeMo's list, YouCookII's `database`, or the object by video of TACoS and ActivityNet Captions."""
    if isinstance(content, list):
        for item in content:
            votes = Counter(_span(pair) for pair in item["times"])
            # DiDeMo's annotators vote for a first and a last chunk. Of tied votes, the earliest wins.
            first, last = min(votes, key=lambda pair: (-votes[pair], pair))
            span = _DIDEMO_CHUNK_SECONDS * first, _DIDEMO_CHUNK_SECONDS * (last + 1)
            seconds = _DIDEMO_CHUNK_SECONDS * int(item["num_segments"])
            yield Moment(item["video"], item["description"], [span], seconds, item.get("annotation_id", ""))
    elif "database" in content:
        videos = content["database"]
        if subset and len({item.get("subset") for item in videos.values()}) > 1:
            log.info("%s: taking its %s subset", path, subset)
            videos = {video: item for video, item in videos.items() if item["subset"] == subset}
        for video, item in videos.items():
            for step in item["annotations"]:
                yield Moment(video, step["sentence"], [_span(step["segment"])], float(item["duration"]))
    else:
        for video, item in content.items():
            # TACoS counts in frames.
            seconds_per_unit = 1 / float(item["fps"]) if "num_frames" in item else 1
            duration = float(item.get("num_frames") or item["duration"]) * seconds_per_unit
            for pair, text in zip(item["timestamps"], item["sentences"], strict=True):
                yield Moment(video, text, [_span(pair, seconds_per_unit)], duration)


def cleaned(path: Path, moments: list[Moment]) -> tuple[list[Moment], dict[str, int]]:
    """Clip the spans to their videos and drop empty ones, as MMN does. Also return a count of each repair."""
    kept, repairs = [], Counter[str]()
    for moment in moments:
        spans = []
        for start, end in moment.spans:
            clipped = max(start, 0), min(end, moment.duration or math.inf)
            if start >= end:
                repairs["dropped: start not before end"] += 1
            elif clipped[0] >= clipped[1]:
                repairs["dropped: outside the video"] += 1
            else:
                repairs["clipped to the video"] += clipped != (start, end)
                spans.append(clipped)
        text = " ".join(str(moment.text).split())
        repairs["dropped: no sentence"] += not text
        if spans and text:
            kept.append(moment._replace(text=text, spans=spans))
    counts = {repair: count for repair, count in repairs.items() if count}
    if counts:
        log.info("%s: %s", path, "; ".join(f"{count:,} {repair}" for repair, count in counts.items()))
    if not kept:
        raise FramebankError(f"{path}: none of its moments lies within its video")
    return kept, counts


def spellings(video: str) -> list[str]:
    """Return the ids that a video may be stored under. TACoS and DiDeMo add an extension, and ActivityNet `v_`."""
    return [video, video.rpartition(".")[0] or video, video.removeprefix("v_")]


def stored(moments: list[Moment], feature: Feature, only: set[str] | None) -> tuple[list[Moment], set[str]]:
    """Return the moments of stored videos, under their stored ids and with a duration, and the missing videos."""
    videos = {moment.video for moment in moments if only is None or not only.isdisjoint(spellings(moment.video))}
    stored_ids = {video: next((name for name in spellings(video) if name in feature), None) for video in videos}
    stored_moments = []
    for moment in moments:
        if name := stored_ids.get(moment.video):
            stored_moments.append(moment._replace(video=name))
    without_duration = {moment.video for moment in stored_moments if moment.duration is None}
    end_seconds = {video: float(rows.end[-1]) for block in feature.blocks(without_duration) for _, video, rows in block}
    if any(map(math.isnan, end_seconds.values())):
        raise FramebankError(
            f"{feature.name}: its times are unknown, and the annotations give no durations; "
            f"import it with {option('fps')}"
        )
    stored_moments = [
        moment._replace(duration=moment.duration or end_seconds[moment.video]) for moment in stored_moments
    ]
    return stored_moments, {video for video, name in stored_ids.items() if name is None}


def read_predictions(path: Path, keys: list[str]) -> list[list[Span]]:
    """Read these queries' predicted spans from QVHighlights' JSON Lines, or from a JSON object keyed by query id."""
    if path.suffix.lower() == ".json":
        content = read_json(path)
    else:
        content = {
            record.required("key"): record.values.get("spans")
            for record in read_table(path, _PREDICTION_COLUMNS, ["key"])
        }
    if missing := set(keys) - set(content if isinstance(content, dict) else ()):
        raise FramebankError(f"{path}: lacks {some_of(missing)}")
    try:
        return [_predicted_spans(content[key]) for key in keys]
    except (TypeError, ValueError, LookupError) as error:
        raise FramebankError(f"{path}: a prediction is not a list of [start, end]") from error


def _predicted_spans(prediction: Any) -> list[Span]:
    """Read a list of spans, or a single one. What follows a span's start and end, such as a score, is ignored."""
    is_single_span = prediction and not isinstance(prediction[0], list)
    spans = [prediction] if is_single_span else prediction
    return [(float(span[0]), float(span[1])) for span in spans]
