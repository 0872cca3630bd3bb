"""Choosing an output's format: as the user says, or else by the suffix of its name."""

import logging
import os
from collections.abc import Sequence
from pathlib import PurePath

from framebank.errors import UsageError
from framebank.spelling import option

log = logging.getLogger("framebank")

# Suffixes that promise a format. Any other, such as .txt or .v2, promises nothing.
_PROMISING = (
    "json jsonl ndjson csv tsv xlsx xls xml yaml html htm trec otio edl srt vtt pdf svg png jpg jpeg mp4 mkv mov webm "
    "parquet arrow feather h5 npy npz pt pkl safetensors zip tar gz"
)
_FORMAT_OF_SUFFIX = {f".{name}": name for name in _PROMISING.split()} | {".hdf5": "h5", ".pq": "parquet"}


def chosen_format(
    out: str | os.PathLike[str], format: str | None, formats: Sequence[str], default: str | None = None
) -> str:
    """Return which of `formats` to write `out` in. `default` serves a name whose suffix promises no format."""
    suffix = PurePath(out).suffix
    promised = _FORMAT_OF_SUFFIX.get(suffix.lower())
    if format:
        check_format(format, formats)
        if promised not in (None, format):
            log.warning("%s: is written in the format %s, although its name ends in %s", out, format, suffix)
        return format
    chosen = promised or default
    if chosen is None or chosen not in formats:
        raise UsageError(f"{out}: its suffix names no format of this output; choose {_in_words(formats)}")
    return chosen


def check_format(format: str, formats: Sequence[str]) -> None:
    """Refuse a format that is not one of these."""
    if format not in formats:
        raise UsageError(f"unknown {option('format')} {format!r}; choose {_in_words(formats)}")


def _in_words(formats: Sequence[str]) -> str:
    return f"{', '.join(formats[:-1])} or {formats[-1]}"
