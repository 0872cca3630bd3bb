"""Word search: its time against tantivy's own, and whether five words that were heard find their place.

    python -m benchmarks.words speed                        # a million records, in long videos and in short ones
    python -m benchmarks.words heard --store DIR --truth FILE   # FILE is the truth.json of benchmarks.spoken_videos

The records are runs of the shared subtitles and speech, with invented names as the rare words. tantivy gets an index of
its own with its defaults. `plain` is one search for any of the exact words, with the texts of the hits. `same` does
more of what framebank does: it asks for all words, then, if that gives too few hits, for any with a wrong letter
allowed in long ones, and it marks the words. Warm times are the medians of different queries, in processor time.
A command is a new process, and the best of three.
"""

import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import tantivy

import framebank
from benchmarks.options import new_parser
from benchmarks.spoken_videos import recordings
from benchmarks.timing import seconds_of
from benchmarks.workloads import data
from framebank.index.words.searcher import WordSearcher
from framebank.index.words.upkeep import index_words
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Record, digest
from framebank.pipeline.store.format.records import RecordRows, encoded_records
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.sizes import bytes_below
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.transcripts import SAID, Transcripts
from framebank.pipeline.subtitles.files import decoded, parsed

_SUBTITLES = ("pysrt/utf-8.srt", "webvtt-py/netflix_chicas_del_cable.vtt", "popeye_p2_truth.srt")
_RECORDS_IN_A_VIDEO = {"long": 300, "short": 4}
_RECORD_SECONDS = 4
_TOP = 10
_COMMAND = """
import sys, tantivy
index = tantivy.Index.open(sys.argv[1])
searcher = index.searcher()
for _, hit in searcher.search(index.parse_query(sys.argv[2], ["text"]), 10, False).hits:
    print(searcher.doc(hit).to_dict())
"""


def made_texts(count: int) -> list[str]:
    """Return texts of three runs of real words each, so that five in a row seldom recur. One in three has a name."""
    chooser = np.random.default_rng(0)
    english = " ".join(recording.text for recording in recordings("") if recording.language == "en").split()
    cues = (cue for name in _SUBTITLES for cue in parsed(decoded(data(f"subtitles/{name}").read_bytes(), None)).cues)
    words = english * 10 + " ".join(line for cue in cues for line in cue.lines).split()
    syllables = [first + second for first in "bdfghklmnprstvz" for second in "aeiou"]
    names = ["".join(name).title() for name in chooser.choice(syllables, (count // 5 + 1, 4)).tolist()]
    firsts, lengths = chooser.integers(len(words), size=(count, 3)), chooser.integers(2, 5, (count, 3))
    named = (len(names) ** chooser.random(count)).astype(int) - 1
    return [
        " ".join([word for first, length in zip(*runs, strict=True) for word in words[first : first + length]])
        + (f" {names[name]}" if number % 3 == 0 else "")
        for number, (name, *runs) in enumerate(zip(named.tolist(), firsts.tolist(), lengths.tolist(), strict=True))
    ]


def write_store(path: Path, texts: Sequence[str], per_video: int) -> None:
    store, spec = Store(path, create=True), FeatureSpec("made", "", Sampling("rows"), step="speech", row_type="records")
    feature, generation, entries = store.claim(Label(spec)), store.new_generation(), []
    for number, first in enumerate(range(0, len(texts), per_video)):
        said = enumerate(texts[first : first + per_video])
        records = [Record(n * _RECORD_SECONDS, (n + 1) * _RECORD_SECONDS, text) for n, text in said]
        name, end = f"v{number}", records[-1].end
        rows = RecordRows.of([encoded_records(records, 0, end)], np.zeros(1), np.array([end], float), None)
        entries.append(Entry(Kind.ROWS, generation, Identity(name, digest(name), 1), name, rows=rows, total_rows=1))
    write_shard(feature.folder, spec, entries, "made")


def write_own_index(path: Path, texts: Sequence[str]) -> None:
    """Index the records as tantivy's tutorial would, with each one's video in both layouts."""
    builder = tantivy.SchemaBuilder()
    builder.add_text_field("text", stored=True)
    builder.add_float_field("start", stored=True)
    for layout in _RECORDS_IN_A_VIDEO:
        builder.add_text_field(layout, stored=True, tokenizer_name="raw", index_option="basic")
    path.mkdir()
    writer = tantivy.Index(builder.build(), str(path)).writer(1_000_000_000, 1)
    for number, text in enumerate(texts):
        videos = {layout: f"v{number // count}" for layout, count in _RECORDS_IN_A_VIDEO.items()}
        writer.add_document(tantivy.Document(text=text, start=float(number), **videos))
    writer.commit()
    writer.wait_merging_threads()


def made_queries(texts: Sequence[str], count: int) -> dict[str, list[str]]:
    chooser = random.Random(0)
    sample = [text.split() for text in chooser.sample(texts, min(len(texts), 200 * count))]
    plain = [words for words in sample if all(map(str.isalpha, words))]
    frequencies = Counter(word.lower() for words in plain for word in words).most_common()

    def in_a_row(length: int) -> Iterator[str]:
        for words in chooser.choices(plain, k=count):
            first = chooser.randrange(len(words) - length + 1)
            yield " ".join(words[first : first + length])

    return {
        "rare word": [word for word, _ in frequencies if len(word) == 8][-count:],
        "common word": [word for word, _ in frequencies[:count]],
        "five words": list(in_a_row(5)),
        "phrase": [f'"{words}"' for words in in_a_row(3)],
    }


def own_search(index: tantivy.Index, narrowing: tantivy.Query | None, is_same: bool) -> Callable[[str], object]:
    searcher, schema = index.searcher(), index.schema

    def hits_of(query: tantivy.Query) -> list:
        return searcher.search(query.and_must_match(narrowing) if narrowing else query, _TOP, False).hits

    def search(text: str) -> object:
        hits = hits_of(query := index.parse_query(text, ["text"], conjunction_by_default=is_same))
        if is_same and len(hits) < _TOP and '"' not in text:
            near = [tantivy.Query.fuzzy_term_query(schema, "text", word) for word in text.lower().split() if word[4:]]
            hits = hits_of(index.parse_query(text, ["text"]).or_should_match(*near))
        documents = [searcher.doc(hit) for _, hit in hits]
        if not is_same:
            return [document.to_dict() for document in documents]
        marker = tantivy.SnippetGenerator.create(searcher, query, schema, "text")
        return [(document.to_dict(), marker.snippet_from_doc(document).highlighted()) for document in documents]

    return search


def warm_milliseconds(search: Callable[[str], object], queries: Sequence[str]) -> float:
    for query in queries:
        search(query)
    return 1000 * statistics.median(seconds_of(partial(search, query), time.process_time) for query in queries)


def command_seconds(*arguments: object) -> float:
    run = partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return min(seconds_of(run) for _ in range(3))


def compare(store: Path, index: tantivy.Index, layout: str, queries: dict[str, list[str]]) -> None:
    opened = Store(store)
    searcher, ids = WordSearcher(opened), Transcripts(opened).features[0].ids
    print(f"{'warm, in ms':<30}{'framebank':>10}{'plain':>8}{'ratio':>7}{'same':>8}{'ratio':>7}")
    scopes = {"": None, ", handle": None, ", 10 videos": frozenset(ids[:10]), ", half": frozenset(ids[::2])}
    handle = framebank.open(store)
    for scope, videos in scopes.items():
        narrowing = tantivy.Query.term_set_query(index.schema, layout, list(videos)) if videos else None
        search = partial(searcher.find, kinds=SAID, top=_TOP, videos=videos)
        for name, texts in queries.items():
            ours = warm_milliseconds((lambda text: handle.search(said=text)) if "handle" in scope else search, texts)
            few = texts[: 3 if len(videos or ()) > 10_000 else None]  # as each takes tantivy a tenth of a second
            own = [warm_milliseconds(own_search(index, narrowing, is_same), few) for is_same in (False, True)]
            print(f"{name + scope:<30}{ours:>10.3f}" + "".join(f"{ms:>8.3f}{ours / ms:>7.2f}" for ms in own))


def speed(scratch: Path, records: int, query_count: int) -> None:
    texts, own = made_texts(records), scratch / "tantivy"
    queries = made_queries(texts, query_count)
    (empty := scratch / "empty").mkdir()
    seconds = seconds_of(lambda: write_own_index(own, texts))
    size_bytes = sum(path.stat().st_size for path in own.iterdir())
    print(f"tantivy indexes {records:,} records in {seconds:.1f} s and {size_bytes / 1e6:.0f} MB")
    for layout, per_video in _RECORDS_IN_A_VIDEO.items():
        write_store(store := scratch / layout, texts, per_video)
        opened = Store(store)
        seconds = seconds_of(partial(index_words, opened))
        megabytes = bytes_below(opened.path / "derived" / "words") / 1e6
        print(f"\n{-(-records // per_video):,} {layout} videos: indexed in {seconds:.1f} s and {megabytes:.0f} MB")
        compare(store, tantivy.Index.open(str(own)), layout, queries)
        words = queries["five words"][0]
        ours = command_seconds("-m", "framebank", "search", "--said", words, "--store", store)
        start = command_seconds("-m", "framebank", "info", "--store", empty)
        theirs = command_seconds("-c", _COMMAND, own, words)
        print(f"a command: {ours:.3f} s, of which any command takes {start:.3f} s; tantivy's {theirs:.3f} s")
        shutil.rmtree(store)


def heard(store: Path, truth_file: Path) -> None:
    """Search for each run of five words. A word's time is taken from its place among its utterance's letters."""
    opened, truth = Store(store), json.loads(truth_file.read_text())
    stored = {found.video: found.records for found in Transcripts(opened).of(kinds=["speech"])}
    true = {video: [Record(u["start"], u["end"], u["text"]) for u in truth[video]] for video in stored}
    searcher = WordSearcher(opened)
    for name, by_video in {"the true text": true, "the transcript": stored}.items():
        places: dict[str, list[tuple[str, float]]] = {}
        for video, records in by_video.items():
            for record in records:
                words, pace = record.text.split(), (record.end - record.start) / max(len(record.text), 1)
                for first in range(len(words) - 4):
                    said = record.start + pace * len(" ".join(words[:first]))
                    places.setdefault(" ".join(words[first : first + 5]), []).append((video, said))
        right_videos = right_places = 0
        for query, where in places.items():
            for match in searcher.find(query, ["speech"], 1):
                # The same recording can be in several videos, which may have heard it differently.
                times = [said for video, said in where if video == match.video]
                right_videos += bool(times)
                right_places += any(abs(match.start - said) <= 2 for said in times)
        shares = (f"{count / max(len(places), 1):.1%}" for count in (right_videos, right_places))
        print(
            "of {:,} queries from {}, {} find their video first, and {} within 2 s".format(len(places), name, *shares)
        )


def main() -> None:
    parser = new_parser(__doc__, ("speed", "heard"))
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=30, help="of each kind")
    parser.add_argument("--store", type=Path, help="has the speech of the videos in --truth")
    parser.add_argument("--truth", type=Path)
    arguments = parser.parse_args()
    if "heard" in arguments.measures and arguments.store and arguments.truth:
        heard(arguments.store, arguments.truth)
    elif arguments.measures == ["heard"]:
        parser.error("heard needs --store and --truth")
    if "speed" in arguments.measures:
        with tempfile.TemporaryDirectory() as scratch:
            speed(Path(scratch), arguments.records, arguments.queries)


if __name__ == "__main__":
    main()
