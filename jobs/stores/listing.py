"""The job `list_videos`."""

from typing import Any

from framebank.options.definition import takes
from framebank.options.stores import ListOptions


@takes(ListOptions)
def list_videos(options: ListOptions) -> Any:
    """Not built yet."""
    raise NotImplementedError
