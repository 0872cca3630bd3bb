"""Which feed a loaded step gets."""

import torch

from framebank.errors import FramebankError
from framebank.extractors.base import Preprocess
from framebank.pipeline.steps.hearing import Speech
from framebank.pipeline.steps.screen_reading import LoadedScreenReading
from framebank.pipeline.steps.step import Computation, InLane, Scan, Sound
from framebank.pipeline.steps.subtitle_reading import LoadedSubtitleReading
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.worker.feeds import Feed, FrameFeed, Resizing, SoundFeed, ThumbnailFeed
from framebank.pipeline.worker.screen_feed import ScreenFeed
from framebank.pipeline.worker.speech_feed import SpeechFeed
from framebank.pipeline.worker.subtitle_feed import SubtitleFeed


def feed_of(spec: FeatureSpec, loaded: Computation | Scan | InLane) -> Feed:
    """Return the feed that gives a loaded step what it asks for."""
    no_input = torch.empty(0, dtype=torch.uint8)
    match loaded:
        case Scan():
            return ThumbnailFeed(spec, None, no_input, loaded)
        case LoadedSubtitleReading():
            return SubtitleFeed(spec, None, no_input, loaded)
        case LoadedScreenReading():
            return ScreenFeed(spec, None, no_input, loaded)
        case Computation(preprocess=Speech()):
            return SpeechFeed(spec, None, loaded.blank_input())
        case Computation(preprocess=Sound() as sound):
            return SoundFeed(spec, None, loaded.blank_input(), sound)
        case Computation(preprocess=Preprocess() as preprocess):
            resizing = Resizing(preprocess, spec.pixels == "square")
            return FrameFeed(spec, loaded.segment, loaded.blank_input(), resizing)
    raise FramebankError(f"{spec.name}: its step must load a Computation with a Preprocess or a Sound, or a Scan")
