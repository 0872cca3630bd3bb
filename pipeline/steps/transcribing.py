"""The step that stores what is said, as records with their times and languages."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from framebank.errors import FramebankError
from framebank.extractors.speech.whisper_models import (
    DEFAULT_SPEECH_MODEL,
    SpeechCheckpoint,
    checked_language,
    resolve_speech_model,
)
from framebank.pipeline.steps.step import Computation, Step
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label
from framebank.spelling import option

if TYPE_CHECKING:
    import torch

ROW_SECONDS = 300
"""A row's last window is half empty on average, and a kill loses the row that is under way."""
_RECIPE = 1
# A row's samples as blocks, joined, in frames and in windows.
_ROW_BYTES = 100 << 20
_FORCED_LANGUAGE = re.compile(r"\+([a-z]{2,3})$")


@dataclass(frozen=True)
class Transcribing(Step):
    """Its spec's `model` is the model's name and, after a plus, the language if that is forced."""

    spec: FeatureSpec
    checkpoint: SpeechCheckpoint = field(compare=False)
    language: str | None = None
    precision: str = "auto"

    @classmethod
    def of(cls, model: str | None, language: str | None, precision: str = "auto") -> Transcribing:
        """Return the step for a Whisper model, or for the default one. With no `language`, each one is found."""
        code = checked_language(language)
        checkpoint = resolve_speech_model(DEFAULT_SPEECH_MODEL if model is None else model)
        checkpoint.check_language(code)
        name, rows = f"{checkpoint.name}+{code}" if code else checkpoint.name, Sampling("fps", 1 / ROW_SECONDS)
        spec = FeatureSpec(name, checkpoint.digest, rows, recipe=_RECIPE, step="speech", row_type="records")
        return cls(spec, checkpoint, code, precision)

    @classmethod
    def following(cls, label: Label) -> Transcribing:
        """Return the step that continues a stored folder, with the very weights that made its rows."""
        spec, hints = label.spec, label.hints
        # A label that was made again from a shard has no hints.
        forced = _FORCED_LANGUAGE.search(spec.model)
        reference = hints.get("weights", _FORCED_LANGUAGE.sub("", spec.model))
        checkpoint = resolve_speech_model(reference, spec.weights, hints.get("revision"))
        if checkpoint.digest != spec.weights:
            raise FramebankError(
                f"{spec.name}: its rows were made with other weights than {reference} has now; give "
                f"{option('text', 'speech')} and {option('speech_model')} to choose the weights"
            )
        language = hints.get("language", forced[1] if forced else "") or None
        return cls(replace(spec, recipe=_RECIPE), checkpoint, language)

    def load(self, device: torch.device) -> Computation:
        from framebank.extractors.speech.whisper import Whisper
        from framebank.pipeline.steps.hearing import hearing

        return hearing(Whisper(self.checkpoint, device, self.precision, self.language))

    def label(self) -> Label:
        hints = {"weights": self.checkpoint.reference, "language": self.language or ""}
        return Label(self.spec, hints | ({"revision": revision} if (revision := self.checkpoint.revision) else {}))

    def memory_bytes(self) -> int:
        return self.checkpoint.memory_bytes

    def lane_bytes(self, on_gpu: bool) -> int:
        return 0 if on_gpu else _ROW_BYTES + self.checkpoint.batch_bytes

    def needs_picture(self) -> bool:
        return False

    def on_this_node(self) -> Step:
        checkpoint = resolve_speech_model(self.checkpoint.reference, self.spec.weights, self.checkpoint.revision)
        if checkpoint.digest != self.spec.weights:
            raise FramebankError(f"its {checkpoint.weights[0]} are not the driver's weights")
        return replace(self, checkpoint=checkpoint)
