"""Finding the subtitle files beside videos, without a listing for each video."""

from typing import NamedTuple

from framebank.pipeline.sources.source import Source


class Sidecar(NamedTuple):
    """A subtitle file of a video."""

    file: Source
    ending: str
    """What its name has after the video's and a separator, such as `en.srt`."""


class Sidecars(NamedTuple):
    """The subtitle files of a video."""

    files: tuple[Sidecar, ...] = ()
    digest: int = 0
    """It changes when one of them is edited, added, renamed or deleted, and is 0 if there are none."""
    doubt: str = ""
    """Why there may be others, if there may."""
