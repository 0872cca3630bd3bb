"""The step that reads the subtitles in a video's file and beside it, as one row with a record for each cue."""

from __future__ import annotations

import codecs
from dataclasses import dataclass
from typing import TYPE_CHECKING

from framebank.errors import UsageError
from framebank.pipeline.steps.step import InLane, Step
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label
from framebank.spelling import option

if TYPE_CHECKING:
    import torch

SUBTITLES = FeatureSpec("cues", "", Sampling("frames", 1), step="subtitles", row_type="records")


@dataclass(frozen=True)
class LoadedSubtitleReading(InLane):
    """The step in a worker."""

    encoding: str | None


@dataclass(frozen=True)
class SubtitleReading(Step):
    """`encoding` is that of the files that are not UTF-8. It changes no other rows, so it is not in the spec."""

    encoding: str | None = None
    spec: FeatureSpec = SUBTITLES

    @classmethod
    def of(cls, encoding: str | None) -> SubtitleReading:
        if encoding is None:
            return cls()
        try:
            "a".encode(encoding)  # unlike a look-up, this refuses codecs such as base64
        except (LookupError, ValueError):
            advice = "give one such as windows-1252, windows-1251, gb18030 or shift_jis"
            raise UsageError(f"{option('subtitle_encoding')}: {encoding!r} is no known encoding; {advice}") from None
        return cls(codecs.lookup(encoding).name)

    @classmethod
    def following(cls, label: Label) -> SubtitleReading:
        """Return the step that continues a stored folder, with the encoding that was last given for it."""
        return cls.of(label.hints.get("encoding"))

    def label(self) -> Label:
        return Label(self.spec, {"encoding": self.encoding} if self.encoding else {})

    def load(self, device: torch.device) -> LoadedSubtitleReading:
        return LoadedSubtitleReading(self.encoding)

    def needs_picture(self) -> bool:
        return False
