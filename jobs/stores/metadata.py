"""The job `set_metadata`."""

from typing import Any

from framebank.options.definition import takes
from framebank.options.stores import MetadataOptions


@takes(MetadataOptions)
def set_metadata(options: MetadataOptions) -> Any:
    """Not built yet."""
    raise NotImplementedError
