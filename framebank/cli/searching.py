"""The commands that index and search."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import framebank
from framebank.cli.commands import command
from framebank.cli.output import JsonOption, checked_format, log, print_json, print_table, write_results, write_text
from framebank.index.search.asked_words import AskedWords
from framebank.options.definition import Option
from framebank.options.shared import DEFAULT_TAG, TagOption, TopicsOption

if TYPE_CHECKING:
    from framebank.options.searching import (
        DuplicatesOptions,
        EmbedOptions,
        IndexingOptions,
        LocateOptions,
        SearchOptions,
    )

_HEADING = "Search"

OutOption = Annotated[Path | None, Option("Write here, in the format of its suffix.", "FILE", Path)]


@command("search", _HEADING)
def search(
    options: "SearchOptions",
    topics: TopicsOption = None,
    top: Annotated[int | None, Option("How many hits: 10, or 1,000 a topic.", "K")] = None,
    json: JsonOption = False,
    format: Annotated[str | None, Option("Instead of a table.", "json|csv|trec|xml")] = None,
    out: OutOption = None,
    html: Annotated[Path | None, Option("Also write a page of thumbnails.", "FILE", Path)] = None,
    tag: TagOption = DEFAULT_TAG,
) -> None:
    """Find the videos or shots that match a text, an image, a stored video, words, or each topic of a file.

    Each gets one hit. For every place in a video where something happens, use `locate`.
    """
    from framebank.jobs.hits.hit_files import HIT_FILES
    from framebank.options.searching import SearchSettings
    from framebank.pipeline.outputs import check_distinct, check_output

    inputs, store = [options.image, topics, options.fusion, options.ids], str(options.store)
    check_distinct(out, html)
    format = checked_format(HIT_FILES, format, json, out, inputs)
    start_seconds = time.monotonic()
    queries = [query for query in (options.text, options.image, options.like, topics) if query is not None]
    asked = AskedWords(options.said, options.written)
    if len(queries) > 1 or not (queries or asked):
        raise framebank.UsageError("give one of a text, --image, --like and --topics, or --said or --written")
    if asked and options.text is not None and " " not in f"{options.text}{options.said or options.written}":
        log.info("%r describes the picture; if it is one of the words, put quotes around them all", options.text)
    if html:
        from framebank.jobs.server.sheet import SHEET

        check_output(html, SHEET, inputs=inputs)
    given_top: dict[str, Any] = {} if top is None else {"top": top}
    results = (
        framebank.search_topics(topics, store, **options.keywords(SearchSettings) | given_top)
        if topics
        else framebank.search(**options.keywords() | given_top)
    )
    write_results(results, format, out, tag, time.monotonic() - start_seconds)
    if html:
        title = ", ".join(str(part) for part in (*queries, asked) if part)
        framebank.write_html({title: results} if isinstance(results, list) else results, store, html)
        log.info("wrote %s", html)


@command("locate", _HEADING)
def locate(
    options: "LocateOptions",
    json: JsonOption = False,
    format: Annotated[str | None, Option("Instead of a table.", "json|csv|otio|edl")] = None,
    out: OutOption = None,
) -> None:
    """Find every moment that matches a text or words, or several texts in order."""
    from framebank.jobs.hits.moment_files import MOMENT_FILES
    from framebank.pipeline.outputs import check_distinct

    check_distinct(out, options.plot, options.clip, options.clips)
    format = checked_format(MOMENT_FILES, format, json, out, [options.ids])
    hits = framebank.locate(**options.keywords())
    if options.clips:
        log.info("wrote %d %s to %s", len(hits), "clip" if len(hits) == 1 else "clips", options.clips)
    if format in ("otio", "edl"):
        write_text(framebank.edit_list(hits, str(options.store), format), out)
    else:
        write_results(hits, format, out, "", 0)


@command("index", _HEADING)
def index(options: "IndexingOptions", json: JsonOption = False) -> None:
    """Build a FAISS index, or add the videos that it lacks, and index the store's words. Search uses both unasked."""
    report = framebank.build_index(**options.keywords())
    if json:
        print_json(report)
        return
    if words := report.get("words"):
        log.info("the word index has %s records in %.1f MiB", f"{words['records']:,}", words["bytes"] / 2**20)
    columns = {
        key: value for key, value in report.items() if key in ("name", "over", "type", "vectors", "added_videos")
    }
    columns["MiB"] = f"{report['bytes'] / 2**20:.1f}"
    columns |= {f"recall@{tuning['top']} ({kind})": tuning["recall"] for kind, tuning in report["efforts"].items()}
    print_table(list(columns), [list(columns.values())])


@command("embed", _HEADING)
def embed(options: "EmbedOptions") -> None:
    """Turn texts and images into vectors that can be compared with a feature's rows, or a head's.

    An argument that ends like an image's name, such as .jpg or .png, is a file. Any other is a text.
    """
    vectors = framebank.embed(**options.keywords())
    log.info("wrote a matrix of %d x %d to %s", *vectors.shape, options.out)


@command("duplicates", _HEADING)
def duplicates(options: "DuplicatesOptions", json: JsonOption = False) -> None:
    """Find pairs of videos that share a stretch, also where it is re-encoded, cropped or otherwise edited.

    Nothing is removed.
    """
    pairs = framebank.duplicates(**options.keywords())
    if json:
        print_json(pairs)
    elif pairs:
        rows = []
        for pair in pairs:
            span, other_span = _span(pair["start"], pair["end"]), _span(pair["other_start"], pair["other_end"])
            rows.append([f"{pair['score']:.4f}", pair["video"], span, pair["other"], other_span])
        print_table(["score", "video", "seconds", "other", "seconds"], rows)
    else:
        log.info("no videos share a stretch")


def _span(start: float | None, end: float | None) -> str | None:
    return None if start is None else f"{start:.2f}-{end:.2f}"
