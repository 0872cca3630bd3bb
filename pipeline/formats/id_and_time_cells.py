"""Reading a cell of any table as an id or a time. A ValueError's text is worded to follow the column's name."""

import math
import re
from typing import Any

_CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:\.\d*)?)")
_MAY_BE_TIMES = re.compile(
    r"(?!.*\d-\d+-\d)[\d\s.,:;+\-\[\]()\x27\x22hms]*\d[\s.\])\x27\x22]*(ms|s|secs?|seconds?|m|mins?|h)?"
)


def text_in(cell: Any) -> str:
    """Return an id, a path or other text without the spaces around it, or "" for an empty cell."""
    if isinstance(cell, float):
        # pandas keeps a column of whole numbers as floats once a cell is empty, and the empty one as NaN.
        if 2**53 < abs(cell) < math.inf:
            raise ValueError(f", {cell}, is a floating-point number that has lost digits; save it as text")
        cell = None if math.isnan(cell) else int(cell) if cell.is_integer() else cell
    if isinstance(cell, dict) and cell.keys() - {"bytes"} == {"path"} and cell.get("bytes") is None:
        cell = cell["path"]  # as Hugging Face's datasets name a file
    if isinstance(cell, list | tuple | dict):
        raise ValueError(" is not text")
    try:
        text = "" if cell is None else cell.decode() if isinstance(cell, bytes) else str(cell)
    except UnicodeError:
        raise ValueError(" is not text") from None
    if "\0" in text:
        raise ValueError(" holds a NUL character")
    return text.strip()


def texts_in(cells: list[Any]) -> list[str]:
    """Return `text_in` of each cell of a column."""
    is_text = set(map(type, cells)) == {str} and "\0" not in "".join(cells)
    return list(map(str.strip if is_text else text_in, cells))


def seconds_in(cell: Any, per_second: float = 1) -> float | None:
    """Return `12.5`, `12,5` or `0:00:12.5` in seconds, or None if empty. A number counts `per_second` to a second."""
    written = text_in(cell)
    text = written.replace(",", ".")
    if not text or text.lower() == "nan":
        return None
    if per_second > 1 and isinstance(cell, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError(f", {written!r}, has a mark that may be for thousands or decimals; leave it out")
    try:
        if clock := _CLOCK_TIME.fullmatch(text):
            value = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
        else:
            value = float(text) / per_second
    except (ValueError, OverflowError):
        value = math.nan
    if not 0 <= value < math.inf:
        forms = "in seconds or h:mm:ss" if per_second == 1 else "as a plain number or h:mm:ss"
        raise ValueError(f", {written[:100]!r}, is not a time {forms}")
    return value


def may_be_time(cell: Any) -> bool:
    """Tell whether a cell is a number, a clock time, or a range or list of them, and not a date."""
    return bool(_MAY_BE_TIMES.fullmatch(str(cell).strip()[:200]))
