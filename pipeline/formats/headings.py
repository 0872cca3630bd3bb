"""The one rule that finds the path and the id among a table's headings. `time_headings` finds the times.

Manifests, tables of shots, lists of ids and imports all use it. Each tuple has the headings that mean one thing, in
the form that `plain_heading` gives, and the first that a table has is the one that is read.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

Columns = Mapping[str, Sequence[str]]
"""Each wanted column with the headings that mean it, the most specific first."""

PATH = (
    *("path", "videopath", "filepath", "file", "filename", "videofile", "source", "video"),
    *("url", "videourl", "contenturl", "uri", "clippath", "imagepath", "imageurl"),
)
"""Where a video is."""
ID = ("id", "videoid", "clipid")
"""The id of what a row describes."""
VIDEO = ("videoid", "video", "vid", "videoname")
"""The video that a row is about, which may be a part of it."""
SHOT = ("shotid", "shot")
"""The shot that a row is about."""

LISTED = frozenset(("id", "video", "path", "duration", "added", "features"))
"""The headings by which a table that `framebank list` wrote is known."""
LISTED_TIMES = ("start", "end")
LISTED_OPTIONAL = (*LISTED_TIMES, "removed", "removed_from")
"""The other headings that are such a table's own, where it has them."""
_PREFIXED = re.compile(rf"metadata_((?:metadata_)*(?i:{'|'.join((*LISTED, *LISTED_OPTIONAL))}))")


def is_listed(headings: Iterable[str]) -> bool:
    """Tell whether these are the headings of `framebank list`, which a spreadsheet may have respelled."""
    return LISTED.issubset(heading.strip().lower() for heading in headings)


def listed_column(heading: str) -> str | None:
    """Return the user's column that a heading of `framebank list` stands for, or None if it is the list's own."""
    heading = heading.strip()
    if heading.lower() in LISTED or heading.lower() in LISTED_OPTIONAL:
        return None
    return prefixed[1] if (prefixed := _PREFIXED.fullmatch(heading)) else heading


def listed_heading(column: str) -> str:
    """Return the heading that `listed_column` reads as this column."""
    return column if listed_column(column) == column.strip() else f"metadata_{column}"


def plain_heading(heading: str) -> str:
    """Return a heading in lower case, without spaces, punctuation and text in parentheses."""
    return re.sub(r"\(.*\)|[\W_]", "", heading).lower()


def column_positions(headings: Sequence[str], columns: Columns) -> dict[str, int]:
    """Find each wanted column among the headings. No heading serves twice, and a tie raises ValueError."""
    plain = [plain_heading(heading) for heading in headings]
    positions: dict[str, int] = {}
    for column, aliases in columns.items():
        free = (alias for alias in aliases if alias in plain and plain.index(alias) not in positions.values())
        if alias := next(free, None):
            if plain.count(alias) > 1:
                raise ValueError(f"two columns are headed {alias!r}")
            positions[column] = plain.index(alias)
    return positions
