"""Hits as text: JSON, CSV, or a TREC run."""

import csv
import io
import json
import operator
from collections import Counter
from collections.abc import Mapping

from framebank.index.scoring.hits import Hit
from framebank.jobs.hits.hit_files import CSV_HEADINGS
from framebank.pipeline.formats.tables import escape_formula
from framebank.pipeline.formats.trec import Run, run_text, run_xml
from framebank.pipeline.shots.tables import qualified_shot_id
from framebank.pipeline.store.decisions.metadata import headings_beside

FORMATS = ("json", "csv", "trec", "xml")
# The topic of a query that has no number.
ONLY_TOPIC = "1"


def formatted(
    results: Mapping[str, list[Hit]] | list[Hit], format: str, tag: str = "framebank", seconds: float = 0
) -> str:
    """Return one query's hits, or each topic's, as text in one of `FORMATS`."""
    topics = {ONLY_TOPIC: results} if isinstance(results, list) else results
    if format == "json":
        values = {topic: [hit.to_json() for hit in hits] for topic, hits in topics.items()}
        return json.dumps(values[ONLY_TOPIC] if isinstance(results, list) else values, indent=2) + "\n"
    if format == "csv":
        return _as_csv(topics)
    run = _as_run(topics)
    return run_text(run, tag) if format == "trec" else run_xml(run, tag, seconds)


def _as_run(topics: Mapping[str, list[Hit]]) -> Run:
    """Convert hits to a TREC run. A run has no video column, so a shared shot id is qualified by its video."""
    keys = {key for hits in topics.values() for key in map(operator.attrgetter("id", "video"), hits)}
    shared = {item for item, videos in Counter(item for item, _ in keys).items() if videos > 1}
    return {
        topic: {qualified_shot_id(hit.video, hit.id) if hit.id in shared else hit.id: hit.score for hit in hits}
        for topic, hits in topics.items()
    }


def _as_csv(topics: Mapping[str, list[Hit]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    columns = list(dict.fromkeys(name for hits in topics.values() for hit in hits for name in hit.metadata or ()))
    has_words = any(hit.passages for hits in topics.values() for hit in hits)
    headings = (*CSV_HEADINGS, "text") if has_words else CSV_HEADINGS
    writer.writerow([*headings, *map(escape_formula, headings_beside(headings, columns))])
    for topic, hits in topics.items():
        for rank, hit in enumerate(hits, start=1):
            values = hit.to_json()
            names = escape_formula(hit.video), escape_formula(hit.shot_text)
            texts = [hit.text or ""] * has_words + [(hit.metadata or {}).get(name, "") for name in columns]
            cells = map(escape_formula, texts)
            writer.writerow([escape_formula(topic), rank, *names, hit.score, values["start"], values["end"], *cells])
    return text.getvalue()
