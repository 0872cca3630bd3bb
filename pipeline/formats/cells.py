"""A table's cell as the text that is stored, and the items of a cell that is a list."""

import json
import math
from contextlib import suppress
from typing import Any


def cell_text(value: Any) -> str:
    """Return any cell as text: lists, objects and truth values as JSON, and nothing as ""."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return (
        json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, list | dict | bool)
        else str(value).strip()
    )


def values_in(cell: str) -> list[str]:
    """Return the items of a cell that is a JSON list, and otherwise the cell alone."""
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return [cell_text(item) for item in json.loads(cell)]
    return [cell]
