"""Options that take one name or several."""

import os
from collections.abc import Sequence

from framebank.pipeline.store.backends.paths import StrPath

Names = StrPath | Sequence[StrPath] | None
"""One name or path, several of them, or None."""


def listed(names: Names) -> list[str]:
    """Return the names as a list of strings."""
    if isinstance(names, str | os.PathLike):
        return [os.fspath(names)]
    return [os.fspath(name) for name in names or ()]
