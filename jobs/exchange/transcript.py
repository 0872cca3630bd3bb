"""The job that gives a store's words to people and to other teams."""

import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath

import framebank
from framebank.arguments import TEXT_KINDS, StrPath, listed
from framebank.errors import FramebankError, UsageError
from framebank.options.definition import takes
from framebank.options.exchange import TranscriptOptions
from framebank.pipeline.exchange.description import TRANSCRIPTS, file_checksum
from framebank.pipeline.exchange.writing.exporting import check_export_output, write_export
from framebank.pipeline.exchange.writing.transcript_files import lines_of, write_folder, write_table
from framebank.pipeline.formats.suffixes import check_format, chosen_format
from framebank.pipeline.outputs import OutputKind, begins_with, check_output, write_output
from framebank.pipeline.sources.subtitle_names import language_of
from framebank.pipeline.store.backends.paths import bucket_path
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.format.entries import Record
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.job_remarks import counted
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.transcripts import Transcript, Transcripts, in_language, tracks_of
from framebank.pipeline.subtitles.writing import TEXT_FORMATS, formatted
from framebank.results import TranscriptLine
from framebank.spelling import option
from framebank.system.cache import Cache

log = logging.getLogger("framebank")

_FORMATS = (*TEXT_FORMATS, "parquet")
_FIRST_BYTES = {"srt": b"1\n", "vtt": b"WEBVTT\n", "txt": b""}
# A file of subtitles has no place for a checksum, and people correct such files by hand. So this remembers which
# contents were written, and only those are replaced.
_WRITTEN = Cache("transcripts", 1 << 16)


class Lines(list[TranscriptLine]):
    """What `transcript` returns."""

    text = ""
    """One video's file in `format`, if that was given without `out`."""
    summary = ""
    """What was written to `out`."""


@takes(TranscriptOptions)
def transcript(options: TranscriptOptions) -> Lines:
    """Return the records of speech, subtitles and text on screen, video by video and in order of time.

    With `out` they are written there instead, and the list is empty: into one Parquet file, into one file of SRT, VTT
    or text for one video, or into a folder of such files. Only an unchanged earlier transcript is replaced.
    """
    out, format = options.out, _format(options)
    store = Store(options.store)
    transcripts, kinds = Transcripts(store), list(dict.fromkeys(listed(options.text) or TEXT_KINDS))
    if not any(feature.spec.step in kinds for feature in transcripts.features):
        lacked = " or ".join(kinds) if options.text else "words"
        raise FramebankError(f"{store.path}: has no {lacked}; run `framebank extract` with {option('text', kinds[0])}")
    videos: Iterable[list[Transcript]] = transcripts.by_video(_selected(store, transcripts, kinds, options), kinds)
    if options.language:
        videos = in_language(videos, language_of(options.language) or options.language)
    lines = Lines()
    if format is None:
        lines.extend(itertools.chain.from_iterable(map(lines_of, videos)))
    elif out and (format == "parquet" or not _names_one_file(out, options.video)):
        check_export_output(out, format, [options.ids])
        lines.summary = _export(videos, format, out)
    else:
        track = functools.cache(lambda: _one_track(videos, len(listed(options.text)) > 1))
        if out:
            _write_file(out, format, track, options.ids)
            lines.summary = f"wrote {counted(len(track()), 'record')} to {out}"
        else:
            lines.text = formatted(track(), format)
    return lines


def _format(options: TranscriptOptions) -> str | None:
    out, format = options.out, options.format
    if out and format is None and PurePath(out).suffix.lower() == ".txt":
        return "txt"
    if out:
        return chosen_format(out, format, _FORMATS)
    if format == "parquet":
        raise UsageError(f"{option('format', format)} needs {option('out')}")
    if format:
        check_format(format, _FORMATS)
    return format


def _names_one_file(out: StrPath, video: str | None) -> bool:
    if os.path.isdir(out) or os.fspath(out).endswith("/"):
        return False
    has_suffix = PurePath(out).suffix.lower().removeprefix(".") in TEXT_FORMATS
    if bucket_path(out) and has_suffix:
        raise UsageError(f"{out}: in a bucket, name a folder, which gets a file for each video")
    return has_suffix or (video is not None and not bucket_path(out))


def _selected(
    store: Store, transcripts: Transcripts, kinds: Sequence[str], options: TranscriptOptions
) -> set[str] | None:
    """Return the videos and shots to give, or None for all. Say which of them have not been through these steps."""
    named = read_ids(options.ids, store, may_be_empty=True)
    if options.video is not None:
        named = {options.video} if named is None else named & {options.video}
    wanted = selected_ids(store, named, options.where, may_be_empty=True)
    if wanted is None:
        return None
    video_of = {name: video for f in store.content_features for name, video in f.videos_of(wanted).items()}
    if unknown := (named or set()) & wanted - video_of.keys():
        raise FramebankError(f"{store.path}: lacks {some_of(unknown)}")
    videos = set(video_of.values())
    if waiting := videos.difference(*(f.videos_of(videos) for f in transcripts.features if f.spec.step in kinds)):
        cause = f"{store.path}: has no transcript yet of {some_of(waiting)}"
        if options.video is not None:
            raise FramebankError(f"{cause}; run `framebank extract` with {option('text', kinds[0])}")
        log.warning("%s", cause)
    return wanted


def _one_track(videos: Iterable[list[Transcript]], merges_kinds: bool) -> list[Record]:
    """Return one video's first track or, if several kinds were named, the first of each."""
    found = list(itertools.islice((video for video in videos if any(one.records for one in video)), 2))
    if len(found) > 1:
        raise UsageError(
            f"one file holds one video; choose it with {option('video')}, or give {option('out')} a folder"
        )
    by_kind = [tracks for video in found for one in video if (tracks := tracks_of(one))]
    chosen = dict(next(iter(tracks.items())) for tracks in by_kind[: None if merges_kinds else 1])
    if others := [label for tracks in by_kind for label in tracks if label not in chosen]:
        advice = f"choose with {option('text')} and {option('language')}, or write all into a folder"
        log.warning("this is %s, and not %s; %s", " and ".join(chosen), " or ".join(others), advice)
    return sorted(itertools.chain(*chosen.values()), key=lambda record: record.start)


def _write_file(out: StrPath, format: str, track: Callable[[], list[Record]], ids: object) -> None:
    def was_written(path: Path) -> bool:
        checksum = file_checksum(path) if begins_with(path, _FIRST_BYTES[format]) else None
        return bool(checksum) and (_WRITTEN.file(checksum).exists() or path.read_bytes() == content())

    def content() -> bytes:
        return formatted(track(), format).encode()

    check_output(out, OutputKind("an unchanged transcript", was_written), inputs=[ids])
    _WRITTEN.file(hashlib.sha256(data := content()).hexdigest()).write(b"")
    write_output(out, data)


def _export(videos: Iterable[list[Transcript]], format: str, out: StrPath) -> str:
    """Write a folder or a table, and return a line that says so."""
    record_counts = []

    def counting() -> Iterator[list[Transcript]]:
        for transcripts in videos:
            record_counts.append(sum(len(transcript.records) for transcript in transcripts))
            yield transcripts

    description = {"made_by": f"framebank {framebank.__version__}", "format": format, "pool": None, "spec": TRANSCRIPTS}
    write = write_table if format == "parquet" else write_folder
    write_export(out, description, lambda path: write(path, counting(), description))
    without = record_counts.count(0)
    summary = (
        f"wrote {counted(sum(record_counts), 'record')} of {counted(len(record_counts) - without, 'video')} to {out}"
    )
    return summary + (f"; {without:,} had no words" if without else "")
