"""A fusion: features and heads with their weights, as JSON. A head's path is relative to the file."""

import json
import os
from pathlib import Path

import pydantic

from framebank.errors import FramebankError
from framebank.pipeline.formats.tables import read_json
from framebank.pipeline.outputs import OutputKind, write_output


class FusionTerm(pydantic.BaseModel, extra="forbid"):
    """One feature (`model`) or head of a fusion, with its weight."""

    model: str | None = None
    head: str | None = None
    weight: float = pydantic.Field(ge=0, allow_inf_nan=False)


def read_fusion(path: Path) -> list[FusionTerm]:
    """Read and check a fusion file, and resolve its heads' paths against the file's folder."""
    try:
        terms = pydantic.TypeAdapter(list[FusionTerm]).validate_python(read_json(path)["members"])
    except (pydantic.ValidationError, KeyError, TypeError) as error:
        raise FramebankError(f"{path}: is not a fusion as `framebank fuse` writes it") from error
    each_is_model_or_head = all(bool(term.model) != bool(term.head) for term in terms)
    if not each_is_model_or_head or not any(term.weight for term in terms):
        raise FramebankError(f"{path}: each member needs either a model or a head, and one a weight above 0")
    return [term.model_copy(update={"head": str(path.parent / term.head)}) if term.head else term for term in terms]


def write_fusion(path: Path, terms: list[FusionTerm]) -> None:
    """Write a fusion file with relative paths, so that it can be moved together with its heads."""
    relative_terms = [
        term.model_copy(update={"head": os.path.relpath(term.head, path.parent)}) if term.head else term
        for term in terms
    ]
    content = {"members": [term.model_dump(exclude_none=True) for term in relative_terms]}
    write_output(path, json.dumps(content, indent=2).encode())


FUSION = OutputKind("a fusion", lambda path: bool(read_fusion(path)) and read_json(path).keys() == {"members"})
