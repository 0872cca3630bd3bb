"""The step that reads subtitles."""

from framebank.pipeline.steps.step import InLane


class LoadedSubtitleReading(InLane):
    """The step in a worker."""
