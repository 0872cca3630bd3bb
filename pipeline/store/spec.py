"""What makes two sets of rows the same feature."""

import json
import re
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from framebank.arguments import TEXT_KINDS, check_choice
from framebank.errors import UsageError
from framebank.pipeline.limits import MAX_FPS, MAX_ROWS
from framebank.pipeline.store.format.entries import digest
from framebank.spelling import option

SamplingKind = Literal["fps", "frames", "keyframes", "segments", "rows", "mean", "max"]

PICTURE_RECIPE = 1
EMBEDDING = "embedding"
_LEFT_OUT = (("step", EMBEDDING), ("row_type", "vectors"))
# By step and model, the records that format 2 kept as fp16 numbers, under a spec with no `row_type`.
_ONCE_FP16 = (("caption", "blip"), ("caption", "blip2"), ("shots", "auto"))


@dataclass(frozen=True)
class Sampling:
    """How a video is divided into the spans that get a row each."""

    kind: SamplingKind
    """`segments` is a segment model's window and stride; the rest are imported rows, of unknown rate or pooled."""
    value: float = 0

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, get_args(SamplingKind))

    @classmethod
    def from_options(cls, fps: float | None, frames: int | None, keyframes: bool) -> "Sampling | None":
        """Return the sampling that the options ask for, or None if none is given."""
        if (fps is not None) + (frames is not None) + keyframes > 1:
            raise UsageError(f"give only one of {option('fps')}, {option('frames')} and {option('keyframes')}")
        if fps is not None:
            if not 1e-6 <= fps <= MAX_FPS:
                raise UsageError(f"{option('fps')} must be between 0.000001 and {MAX_FPS}, not {fps:g}")
            return cls("fps", float(fps))
        if frames is not None:
            if not 1 <= frames <= MAX_ROWS:
                raise UsageError(f"{option('frames')} must be between 1 and {MAX_ROWS:,}, not {frames}")
            return cls("frames", frames)
        return cls("keyframes") if keyframes else None

    def __str__(self) -> str:
        return (np.format_float_positional(float(self.value), trim="-") if self.value else "") + self.kind


@dataclass(frozen=True)
class FeatureSpec:
    """Everything that decides what a feature's rows are. Rows with different specs never share a folder."""

    model: str
    weights: str
    """The digest of the model's files."""
    sampling: Sampling
    pixels: str = "square"
    int8: bool = False
    shots: bool = False
    imported: bool = False
    recipe: int = PICTURE_RECIPE
    step: str = EMBEDDING
    """What the rows are. Only embeddings are trained on and exported."""
    row_type: Literal["vectors", "records"] = "vectors"
    """Whether a row holds one vector, or any number of records with their own times."""

    def __post_init__(self) -> None:
        check_choice("row_type", self.row_type, ("vectors", "records"))
        if self.has_records and self.step == EMBEDDING:
            raise UsageError(f"{self.model}: embeddings are vectors, so a spec of records needs a `step` of its own")

    @property
    def has_records(self) -> bool:
        return self.row_type == "records"

    @property
    def has_words(self) -> bool:
        return self.has_records and self.step in TEXT_KINDS

    @property
    def is_content(self) -> bool:
        """Whether the rows are embeddings or words, which are searched, and brought up to date by `extract`."""
        return self.step == EMBEDDING or self.has_words

    def require_vectors(self) -> None:
        if self.has_records:
            raise UsageError(f"{self.name} holds records, and this needs vectors")

    @property
    def name(self) -> str:
        """The name of the feature's folder, such as `clip-vit-b32@1fps`."""
        flags = {"stored": self.pixels == "stored", "int8": self.int8, "shots": self.shots}
        marks = [mark for mark, is_set in (flags | {"imported": self.imported}).items() if is_set]
        stem = self.model if self.step == EMBEDDING else f"{self.step}-{self.model}"
        # How long a row of words lasts is the step's own affair.
        return "-".join([f"{folder_safe(stem)}@{'words' if self.has_words else self.sampling}", *marks])

    @property
    def second_name(self) -> str:
        """The folder's name if other weights have taken `name`."""
        return f"{self.name}-{digest(self.to_json()) >> 31:08x}"

    def to_dict(self) -> dict[str, Any]:
        """Leave out the defaults of later fields, since indexes and heads recognise their feature by this very form."""
        return {key: value for key, value in asdict(self).items() if (key, value) not in _LEFT_OUT}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), sort_keys=True)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "FeatureSpec":
        spec = replace(cls(**values), sampling=Sampling(**values["sampling"]))
        return replace(spec, row_type="records") if (spec.step, spec.model) in _ONCE_FP16 else spec


# The two folders whose entries hold no rows, but what people have decided about videos.
COLUMNS = FeatureSpec("columns", "", Sampling("rows"), imported=True, step="metadata")
REMOVALS = FeatureSpec("videos", "", Sampling("rows"), imported=True, step="removals")


def folder_safe(model: str) -> str:
    """Turn a model's name into one that any file system takes."""
    return re.sub(r"[^\w.+-]", "-", model).lstrip(".")[:160]
