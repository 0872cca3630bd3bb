"""The job `copy`."""

from typing import Any

from framebank.options.definition import takes
from framebank.options.stores import CopyOptions


@takes(CopyOptions)
def copy(options: CopyOptions) -> Any:
    """Not built yet."""
    raise NotImplementedError
