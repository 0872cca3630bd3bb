"""TRECVID's files: topics, judgments and runs."""

import csv
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar
from xml.etree import ElementTree

from framebank.errors import FramebankError
from framebank.pipeline.formats.escaping import escaped, unescaped
from framebank.pipeline.formats.tables import NoHeader, line_error, read_lines, read_table
from framebank.system.atomic import write_atomically

T = TypeVar("T")
Run = dict[str, dict[str, float]]
"""Per topic, each item's score."""

XML_ITEMS = 1000
_DTD = "https://www-nlpir.nist.gov/projects/tv2023/dtds/videoAdhocSearchResults.dtd"
_XML_START = f'<!DOCTYPE videoAdhocSearchResults SYSTEM "{_DTD}">\n'
_WRITTEN_LINE = re.compile(r"(\S+) 0 \S+ (\d+) (\S+) \S*\n")
_TOPIC_COLUMNS = {
    "topic": ("topic", "topicid", "queryid", "qid", "number", "tnum", "id", "key"),
    "text": ("text", "query", "sentence", "description", "title", "caption"),
}
_TITLE_LINES = 5
_MAX_XML_BYTES = 256 << 20
# The same items come up for many topics.
_written = functools.lru_cache(1 << 16)(escaped)


class Judgment(NamedTuple):
    """An assessor's grade for one item, and the sampling stratum that the item was pooled in."""

    stratum: str
    grade: int
    """Above 0 is relevant, 0 is not, and -1 was pooled but not judged."""


Qrels = dict[str, dict[str, Judgment]]


def prefixed(topic: str) -> str:
    """Return an ad-hoc topic's number with the 1 that NIST's judgments put before it. Those topics began at 501."""
    return f"1{topic}" if re.fullmatch(r"[5-9]\d\d", topic) else topic


def unprefixed(topic: str) -> str:
    """Return a topic's number without NIST's prefix, if it has one."""
    return topic[1:] if topic[:1] == "1" and prefixed(topic[1:]) == topic else topic


def _renamed(values: Mapping[str, T], rename: Callable[[str], str]) -> dict[str, T]:
    """Add or drop NIST's prefix, except where 500 and 1500 are both topics and would become one."""
    return {topic if rename(topic) in values else rename(topic): value for topic, value in values.items()}


def aligned(values: Mapping[str, T], topics: Mapping[str, object]) -> dict[str, T]:
    """Return the values whose topic is in `topics`, keyed as it is there, with or without NIST's prefix."""
    matched = {}
    for topic in topics:
        other_spelling = prefixed(topic) if prefixed(topic) != topic else unprefixed(topic)
        if topic in values or (other_spelling in values and other_spelling not in topics):
            matched[topic] = values[topic if topic in values else other_spelling]
    return matched


def ranked(scores: Mapping[str, float]) -> list[str]:
    """Return the items in descending order of score, and of the id as it is written where scores are equal."""
    return [
        item for _, _, item in sorted(zip(scores.values(), map(_written, scores), scores, strict=True), reverse=True)
    ]


def read_topics(path: Path) -> dict[str, str]:
    """Read each topic's text from lines of `NUMBER TEXT`, or from a table with these columns."""
    try:
        records = read_table(path, _TOPIC_COLUMNS, ["topic", "text"])
        rows = [(record.line, record.required("topic"), record.required("text")) for record in records]
    except NoHeader:
        rows = list(_topic_lines(path))
    topics: dict[str, str] = {}
    for line, topic, text in rows:
        single_spaced = " ".join(text.split())
        if topics.setdefault(topic, single_spaced) != single_spaced:
            raise line_error(path, line, f"topic {topic} is there twice")
    if not topics:
        raise FramebankError(f"{path}: holds no topics")
    return topics


def _topic_lines(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, topic and text of each `NUMBER TEXT` line, passing over a title."""
    has_topic = False
    for lines_before, (number, line) in enumerate(_filled_lines(path)):
        match = re.fullmatch(r'"?([^\s,;|"]*\d[^\s,;|"]*?)[.:]?"?[\s,;|]+(.*?)[\s,;|]*', line)
        if match and (text := re.sub(r'^"(.*)"$', r"\1", match[2]).replace('""', '"').rstrip('"')):
            has_topic = True
            yield number, match[1], text
        elif has_topic or lines_before >= _TITLE_LINES:
            raise line_error(path, number, "it is not a topic's number followed by its text")


def read_qrels(path: Path) -> Qrels:
    """Read judgments from lines of `topic 0 item stratum judgment`. Without strata, all are in one."""
    qrels: Qrels = defaultdict(dict)
    for number, cells in _rows(path, (4, 5), -1, "topic 0 shot stratum judgment"):
        topic, item, grade = cells[0], cells[2], _number(cells[-1])
        if grade != int(grade):
            raise line_error(path, number, f"its judgment, {cells[-1]}, is not a whole number")
        if item in qrels[topic]:
            raise line_error(path, number, f"{item} is judged twice for topic {topic}")
        qrels[topic][item] = Judgment(cells[3] if len(cells) == 5 else "1", int(grade))
    return dict(qrels)


def read_run(path: Path) -> Run:
    """Read TRECVID's XML, or lines of `topic 0 item rank score tag`. A repeated item has its last score."""
    if _is_xml(path):
        return _xml_run(path)
    run: Run = defaultdict(dict)
    for _, cells in _rows(path, (5, 6), 4, "topic 0 shot rank score tag"):
        run[cells[0]][cells[2]] = _number(cells[4])
    return dict(run)


def read_elapsed_seconds(path: Path) -> dict[str, float]:
    """Return each topic's search time in a run that `read_run` accepts. A text run records none."""
    topics = ElementTree.parse(path).iter("videoAdhocSearchTopicResult") if _is_xml(path) else ()
    times = {topic.attrib["tNum"].strip(): _number(topic.get("elapsedTime", "")) for topic in topics}
    return {topic: seconds for topic, seconds in times.items() if 0 <= seconds < math.inf}


def _is_xml(path: Path) -> bool:
    return next(_filled_lines(path), (0, ""))[1].startswith("<")


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is neither empty nor a comment, with its number."""
    lines = enumerate(map(str.strip, read_lines(path)), start=1)
    return ((number, line) for number, line in lines if line.strip(',;|\t "') and line[0] != "#")


def _rows(path: Path, widths: Sequence[int], numeric_column: int, layout: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and cells of each line, passing over a title or headings above the first row.

    The first row has one of `widths` cells, and all others must match it. `layout` names the columns in errors.
    """
    width = 0
    for lines_before, (number, line) in enumerate(_filled_lines(path)):
        cells = _cells(line, widths)
        if len(cells) in ((width,) if width else widths) and math.isfinite(_number(cells[numeric_column])):
            width = len(cells)
            yield number, [unescaped(cell) for cell in cells]
        elif width or lines_before >= _TITLE_LINES or re.match(r'"?\d+"?[\s,;|]+"?Q?0\b', line):
            raise line_error(path, number, f"it is not `{layout}`, with a finite number")
    if not width:
        raise FramebankError(f"{path}: has no line of the form `{layout}`")


def _cells(line: str, widths: Sequence[int]) -> list[str]:
    """Split a line into one of `widths` cells, if any separator does so."""
    # A table that a spreadsheet has saved can have spaces in its third column, the id.
    for delimiter in "\t,;|" if " " in line else "":
        if line.count(delimiter) >= min(widths) - 1 and len(line) < csv.field_size_limit():
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
            if len(cells) in widths and all(len(cell.split()) == 1 for cell in cells[:2] + cells[3:]):
                return cells
    for separators in (r"\s", r"\s;|", r"\s,"):
        cells = [cell.strip('"') for cell in re.findall(f"[^{separators}]+", line)]
        if len(cells) in widths and cells[0][-1:] not in (",", ";", "|"):
            break
    return cells


def _number(text: str) -> float:
    """Parse a number with a decimal point or comma, giving NaN for anything else."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _xml_run(path: Path) -> Run:
    """Read a run in TRECVID's XML. Expat fetches no DTD, and limits the expansion of entities."""
    if path.stat().st_size > _MAX_XML_BYTES:
        raise FramebankError(f"{path}: is larger than {_MAX_XML_BYTES >> 20} MiB")
    try:
        root = ElementTree.parse(path).getroot()
        if len(list(root.iter("videoAdhocSearchRunResult"))) != 1:
            raise ValueError("it must hold exactly one videoAdhocSearchRunResult")
        run: Run = {}
        for topic in root.iter("videoAdhocSearchTopicResult"):
            number = topic.attrib["tNum"].strip()
            if number in run:
                raise ValueError(f"topic {number} is there twice")
            items = (item.attrib for item in topic.iter("item"))
            # XML holds ranks and no scores, so the scores count down from a constant.
            run[number] = {unescaped(item["shotId"].strip()): 10000.0 - int(item["seqNum"]) for item in items}
        return _renamed(run, prefixed)
    except (ElementTree.ParseError, ValueError, KeyError) as error:
        cause = f"an element lacks {error}" if isinstance(error, KeyError) else error
        raise FramebankError(f"{path}: is not a TRECVID run: {cause}") from error


def run_text(run: Run, tag: str = "framebank") -> str:
    """Return a run as lines of `topic 0 item rank score tag`."""
    tag, topic_texts = escaped(tag), []
    for topic, scores in _renamed(run, prefixed).items():
        start, ranks = f"{escaped(topic)} 0", enumerate(ranked(scores), start=1)
        topic_texts.append(
            "".join([f"{start} {_written(item)} {rank} {scores[item]!r} {tag}\n" for rank, item in ranks])
        )
    return "".join(topic_texts)


def run_xml(run: Run, tag: str = "framebank", seconds: float = 0, earlier: Sequence[Mapping[str, float]] = ()) -> str:
    """Return XML for a fully automatic run of the main task, with the first thousand items of each topic.

    A topic's time is an equal share of `seconds`, and its times in the `earlier` runs that this one was made from.
    """
    root = ElementTree.Element("videoAdhocSearchResults")
    kind = {"trType": "D", "class": "F", "task": "M", "novelty": "C", "algo": "V"}
    result = ElementTree.SubElement(root, "videoAdhocSearchRunResult", kind, pid=tag, priority="1", desc=tag)
    topics = _renamed(run, unprefixed)
    earlier = [aligned(times, topics) for times in earlier]
    for topic, scores in topics.items():
        # Rounded up, so that a quick search does not claim to have taken no time.
        elapsed = math.ceil(10 * seconds / len(run)) / 10 + sum(times.get(topic, 0) for times in earlier)
        attributes = {"tNum": topic, "elapsedTime": f"{elapsed:.1f}"}
        element = ElementTree.SubElement(result, "videoAdhocSearchTopicResult", attributes)
        for rank, item in enumerate(ranked(scores)[:XML_ITEMS], start=1):
            # XML holds spaces, but a reader strips those at an id's ends.
            shot = item if item == item.strip() else escaped(item)
            ElementTree.SubElement(element, "item", seqNum=str(rank), shotId=shot)
    ElementTree.indent(root, "")
    return f"{_XML_START}{ElementTree.tostring(root, 'unicode')}\n"


def write_run(
    path: Path, run: Run, tag: str = "framebank", seconds: float = 0, earlier: Sequence[Mapping[str, float]] = ()
) -> None:
    """Write a run as text, or as `run_xml` does if the name ends in .xml. A user's path must pass `check_output`."""
    text = run_xml(run, tag, seconds, earlier) if path.suffix.lower() == ".xml" else run_text(run, tag)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path.resolve(), text.encode())


def is_written_text_run(path: Path) -> bool:
    """Tell whether a file is as `run_text` writes it. `read_run` takes much more, and judgments among it."""
    ranks: Counter[str] = Counter()
    for line in read_lines(path):
        if not (cells := _WRITTEN_LINE.fullmatch(line)):
            return False
        ranks[cells[1]] += 1
        if int(cells[2]) != ranks[cells[1]] or repr(_number(cells[3])) != cells[3]:
            return False
    return True


def is_written_xml_run(path: Path) -> bool:
    """Tell whether a file is a run that begins as `run_xml` begins it."""
    return next(read_lines(path)) == _XML_START and bool(_xml_run(path))
