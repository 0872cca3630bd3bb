"""A fusion: the weights of features, heads and words, as JSON. A head's path is relative to the file."""

import json
import os
from pathlib import Path

import pydantic

from framebank.errors import FramebankError
from framebank.index.scoring.checks import MAX_WORD_WEIGHT
from framebank.pipeline.formats.tables import read_json
from framebank.pipeline.outputs import OutputKind, write_output


class FusionTerm(pydantic.BaseModel, extra="forbid"):
    """One feature (`model`) or head of a fusion, with its weight."""

    model: str | None = None
    head: str | None = None
    weight: float = pydantic.Field(ge=0, allow_inf_nan=False)


class Fusion(pydantic.BaseModel):
    """The content of a fusion file."""

    members: list[FusionTerm]
    words: float | None = pydantic.Field(None, ge=0, le=MAX_WORD_WEIGHT)
    """The weight of words, if one was chosen."""


def read_fusion(path: Path) -> Fusion:
    """Read and check a fusion file, and resolve its heads' paths against the file's folder."""
    try:
        fusion = Fusion.model_validate(read_json(path))
    except pydantic.ValidationError as error:
        raise FramebankError(f"{path}: is not a fusion as `framebank fuse` writes it") from error
    terms = fusion.members
    each_is_model_or_head = all(bool(term.model) != bool(term.head) for term in terms)
    if not each_is_model_or_head or not any(term.weight for term in terms):
        raise FramebankError(f"{path}: each member needs either a model or a head, and one a weight above 0")
    terms = [term.model_copy(update={"head": str(path.parent / term.head)}) if term.head else term for term in terms]
    return Fusion(members=terms, words=fusion.words)


def write_fusion(path: Path, terms: list[FusionTerm], words: float | None = None) -> None:
    """Write a fusion file with relative paths, so that it can be moved together with its heads."""
    relative_terms = [
        term.model_copy(update={"head": os.path.relpath(term.head, path.parent)}) if term.head else term
        for term in terms
    ]
    content = Fusion(members=relative_terms, words=words).model_dump(exclude_none=True)
    write_output(path, json.dumps(content, indent=2).encode())


FUSION = OutputKind("a fusion", lambda path: bool(read_fusion(path)) and read_json(path).keys() <= {"members", "words"})
