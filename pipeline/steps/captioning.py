"""The step that writes a caption for the middle frame of each video or shot, as a record that spans it."""

from __future__ import annotations

import os
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from framebank.errors import UsageError
from framebank.extractors.base import loading
from framebank.extractors.cards import CAPTIONERS
from framebank.extractors.registry import ModelChoice
from framebank.pipeline.steps.step import Computation, Step
from framebank.pipeline.store.format.entries import Record, digest
from framebank.pipeline.store.spec import FeatureSpec, Sampling

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Captioning(Step):
    spec: FeatureSpec
    local_weights: Path | None

    @staticmethod
    def check(model: ModelChoice) -> None:
        if model.name not in CAPTIONERS:
            raise UsageError(f"unknown captioning model {model.name!r}; choose {' or '.join(CAPTIONERS)}")

    @classmethod
    def of(cls, model: ModelChoice, per_shot: bool) -> Captioning:
        weights = "" if model.path is None else _identity_of(model.path)
        spec = FeatureSpec(
            model.name, weights, Sampling("frames", 1), shots=per_shot, step="caption", row_type="records"
        )
        return cls(spec, model.path)

    def load(self, device: torch.device) -> Computation:
        card = CAPTIONERS[self.spec.model]
        with loading(card.name, self.local_weights):
            captioner = pkgutil.resolve_name(card.loader)(card, self.local_weights, device)

        return Computation(lambda pixels: [[Record(text=text)] for text in captioner(pixels)], 0, captioner.preprocess)

    def memory_bytes(self) -> int:
        parameters = (CAPTIONERS[self.spec.model].size or 0) * 1_000_000
        return 2 * sum(path.stat().st_size for path in _files_of(self.local_weights)) or 4 * parameters


def _files_of(weights: Path | None) -> list[Path]:
    paths = [] if weights is None else [weights, *sorted(weights.glob("*"))]
    return [path for path in paths if path.is_file()]


def _identity_of(weights: Path) -> str:
    """Tell local weights apart by their files' names, sizes and time stamps, which spares reading gigabytes."""
    files = [(path.name, os.path.getsize(path), os.path.getmtime(path)) for path in _files_of(weights)]
    return f"{digest(repr(files)):016x}"
