"""The job `relocate`."""

from typing import Any

from framebank.options.definition import takes
from framebank.options.stores import RelocateOptions


@takes(RelocateOptions)
def relocate(options: RelocateOptions) -> Any:
    """Not built yet."""
    raise NotImplementedError
