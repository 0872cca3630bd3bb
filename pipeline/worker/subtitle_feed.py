"""The feed that reads subtitles."""

from dataclasses import dataclass

from framebank.pipeline.steps.subtitle_reading import LoadedSubtitleReading
from framebank.pipeline.worker.feeds import Feed


@dataclass(frozen=True)
class SubtitleFeed(Feed):
    loaded: LoadedSubtitleReading
