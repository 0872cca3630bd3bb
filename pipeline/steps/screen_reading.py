"""The step that reads the text on screen."""

from framebank.pipeline.steps.step import InLane


class LoadedScreenReading(InLane):
    """The step in a worker."""
