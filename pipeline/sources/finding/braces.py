"""WebDataset's way to name many archives at once, such as `shard-{000..099}.tar` or `{train,val}.tar`."""

import itertools
import math
import os
import re
from collections.abc import Sequence

from framebank.errors import FramebankError
from framebank.pipeline.limits import MAX_ARCHIVES_IN_PATTERN
from framebank.pipeline.remote.urls import without_secrets
from framebank.pipeline.sources.finding.video_names import ARCHIVE_SUFFIXES, has_suffix

_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*,[^{}]*)\}")


def expand_braces(argument: str) -> list[str]:
    """Return the archives that a pattern names, and any other argument as it is."""
    if "{" not in argument or not has_suffix(argument, ARCHIVE_SUFFIXES) or os.path.lexists(argument):
        return [argument]
    sections = _BRACES.split(argument)
    choices = [_choices(section) if place % 2 else ([section], 0) for place, section in enumerate(sections)]
    if math.prod(len(values) for values, _ in choices) > MAX_ARCHIVES_IN_PATTERN:
        limit = f"{MAX_ARCHIVES_IN_PATTERN:,} archives, which is the limit"
        raise FramebankError(f"{without_secrets(argument)}: names more than {limit}")
    texts = ([str(value).zfill(width) for value in values] for values, width in choices)
    return list(map("".join, itertools.product(*texts)))


def _choices(inside: str) -> tuple[Sequence[str] | range, int]:
    """Return what a pair of braces stands for, and the width to which numbers are padded, as a shell does it."""
    if "," in inside:
        return inside.split(","), 0
    ends = inside.split("..")
    first, last = map(int, ends)
    step = 1 if first <= last else -1
    is_padded = any(len(end) > 1 and end[0] == "0" for end in ends)
    return range(first, last + step, step), max(map(len, ends)) if is_padded else 0
