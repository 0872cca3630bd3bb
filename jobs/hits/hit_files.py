"""Files of hits as outputs: JSON, CSV and TREC runs. It imports no torch, so a wrong call is refused at once."""

import json
from pathlib import Path
from typing import Any

from framebank.index.scoring.hits import Hit, Passage
from framebank.pipeline.formats.trec import is_written_text_run, is_written_xml_run
from framebank.pipeline.outputs import OutputKind, begins_with

CSV_HEADINGS = ("topic", "rank", "video", "shot", "score", "start", "end")
# The keys of the barest hit, and of one with everything that a hit can have.
_FEWEST_JSON_KEYS = Hit(0, "id", "video", 0, 1).to_json().keys()
_MOST_JSON_KEYS = (
    Hit(0, "id", "video", 0, 1, True, {"column": "value"}, ("shot",), (Passage("", 0, 1, ""),)).to_json().keys()
)


def written_json(path: Path) -> Any:
    """Return a file's JSON value if it is laid out as framebank writes it, and None if another program has saved it."""
    if not any(begins_with(path, start) for start in (b"[]\n", b"[\n  {\n", b'{\n  "')):
        return None
    text = path.read_text()
    value = json.loads(text)
    return value if text == json.dumps(value, indent=2) + "\n" else None


def _is_json_of_hits(path: Path) -> bool:
    value = written_json(path)
    return all(
        isinstance(hits, list) and all(_FEWEST_JSON_KEYS <= hit.keys() <= _MOST_JSON_KEYS for hit in hits)
        for hits in (value.values() if isinstance(value, dict) else [value])
    )


def _is_table_of_hits(path: Path) -> bool:
    # A spreadsheet in which the hits were annotated saves the headings without the quotes.
    return begins_with(path, ",".join(f'"{heading}"' for heading in CSV_HEADINGS).encode())


HIT_FILES = {
    "json": OutputKind("a JSON file of hits", _is_json_of_hits),
    "csv": OutputKind("a table of hits", _is_table_of_hits),
    "trec": OutputKind("a text run", is_written_text_run),
    "xml": OutputKind("an XML run", is_written_xml_run),
}
"""By format."""
