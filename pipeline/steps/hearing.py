"""The computation that turns a batch of windows into records."""

from typing import Protocol

import numpy as np
import torch

from framebank.extractors.speech.voice_detector import SAMPLE_RATE
from framebank.extractors.speech.whisper import Segment
from framebank.pipeline.speech.timing import records_of
from framebank.pipeline.speech.windows import INPUT_LENGTH, WINDOW_SAMPLES, WINDOW_SECONDS, Window
from framebank.pipeline.steps.step import Computation, Sound
from framebank.pipeline.store.format.entries import Record


class Speech(Sound):
    """Asks for the windows of each row's speech, as `Window.as_input` lays them out. Their records make the row."""

    def __init__(self) -> None:
        super().__init__(WINDOW_SECONDS, SAMPLE_RATE)

    @property
    def input_length(self) -> int:
        return INPUT_LENGTH


class Recogniser(Protocol):
    """A model of speech, such as `Whisper`."""

    batch_size: int
    precision: str

    def transcribe(self, windows: np.ndarray) -> list[list[Segment]]: ...


def hearing(recogniser: Recogniser) -> Computation:
    def records_in(batch: torch.Tensor) -> list[list[Record]]:
        inputs = batch.cpu().numpy()
        windows = [Window.after_samples(values) for values in inputs[:, WINDOW_SAMPLES:]]
        return list(map(records_of, recogniser.transcribe(inputs[:, :WINDOW_SAMPLES]), windows))

    return Computation(records_in, 0, Speech(), batch_size=recogniser.batch_size, precision=recogniser.precision)
