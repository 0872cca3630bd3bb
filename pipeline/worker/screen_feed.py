"""The feed that reads the text on screen."""

from dataclasses import dataclass

from framebank.pipeline.steps.screen_reading import LoadedScreenReading
from framebank.pipeline.worker.feeds import Feed


@dataclass(frozen=True)
class ScreenFeed(Feed):
    loaded: LoadedScreenReading
