"""A step from another package, which turns sound into records: the notes that are played, with their times."""

import itertools

import torch

from framebank import Record
from framebank.pipeline.steps.step import Computation, Sound, Step
from framebank.pipeline.store.spec import FeatureSpec, Sampling

NOTES = ["do", "do#", "re", "re#", "mi", "fa", "fa#", "sol", "sol#", "la", "la#", "si"]


def notes_in(samples):
    """Name the loudest pitch of each tenth of a second, and make a record of each run of one note."""
    strength, pitch = torch.fft.rfft(samples.reshape(-1, 800)).abs().max(1)
    semitones = (12 * torch.log2(10 * pitch.clamp(min=1) / 261.6)).round().long() % 12
    names = [NOTES[number] if loud > 10 else None for number, loud in zip(semitones, strength, strict=True)]
    runs = ((name, list(tenths)) for name, tenths in itertools.groupby(range(len(names)), names.__getitem__))
    return [Record(tenths[0] / 10, (tenths[-1] + 1) / 10, name) for name, tenths in runs if name]


class Tones(Step):
    spec = FeatureSpec("notes", "", Sampling("fps", 0.25), step="tones", row_type="records")

    def load(self, device):
        return Computation(lambda batch: list(map(notes_in, batch.cpu())), 0, Sound(seconds=4, sample_rate=8000))
