"""One part of the word index: some transcripts of one folder, in files that never change.

Each record is a document of tantivy's, whose *window* is its own terms and the first of those that follow it. Documents
are in the order of `tie_order`, so tantivy gives equal matches in the order of the results.
After the records come the part's distinct terms and compounds, among which near spellings are looked up.
"""

import io
import itertools
import json
import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tantivy
from tantivy import Occur, Query

from framebank.index.words.terms import compounds_in, shape_of, terms_of
from framebank.pipeline.sequences import bounds_of, codes_of
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.transcripts import WRITTEN, Transcript
from framebank.system.cache import stamp_of

FORMAT = 4
MANIFEST = "part.json"
RUN_OVER_TERMS = 10
"""A window has this many terms after its record's own."""
RUN_OVER_SECONDS = 3.0
"""Words run over into the next record of their track if it begins at most this long after their own ends."""
EARLY_SHARE = 32
"""One document in this many, from the first on, is marked as early."""

_ARRAYS = "records"
_GRAM = 4
# tantivy answers for a set of terms by marking their documents among all, which pays only for many.
_MOST_IN_A_UNION = 64
_TIE_SECONDS = 60
_SPELT_LENGTHS = range(3, 65)
_MOST_SPELLINGS = 1000
# More than any part needs, so that it is one segment. Only what is used is taken.
_WRITER_BYTES = 3_000_000_000


def _schema() -> tantivy.Schema:
    builder = tantivy.SchemaBuilder()
    for name in ("own", "window", "pairs", "video", "spelling", "shape", "grams", "joined"):
        builder.add_text_field(name, tokenizer_name="whitespace", index_option="basic")
    return builder.build()


_SCHEMA = _schema()


def having(field: str, term: str) -> Query:
    """`window` has a window's terms, `pairs` each `pair` of them, and `own` those of both that begin in the record."""
    return Query.term_query(_SCHEMA, field, term, "basic")


def having_any(field: str, terms: Sequence[str]) -> Query:
    if len(terms) > _MOST_IN_A_UNION:
        return Query.term_set_query(_SCHEMA, field, terms)
    return either([having(field, term) for term in terms])


def either(queries: Sequence[Query]) -> Query:
    return queries[0] if len(queries) == 1 else Query.boolean_query([(Occur.Should, query) for query in queries])


def having_all(queries: Sequence[Query]) -> Query:
    return queries[0] if len(queries) == 1 else Query.boolean_query([(Occur.Must, query) for query in queries])


def in_videos(videos: Sequence[int]) -> Query:
    return having_any("video", list(map(str, videos)))


pair = "_".join
EARLY = having("video", "early")


class Part:
    """An open part. It stays usable after its files are deleted."""

    def __init__(self, name: str, manifest: dict[str, Any], files: Mapping[str, io.FileIO]) -> None:
        """The `files` must be on a local disk, and have been checked."""
        self.name, self.kind = name, str(manifest["kind"])
        self._stamps = {file.name: stamp_of(file.fileno()) for file in files.values()}
        self.size_bytes = sum(stamp.size for stamp in self._stamps.values())
        self._data = mmap.mmap(files[_ARRAYS].fileno(), 0, access=mmap.ACCESS_READ)
        arrays = {key: np.frombuffer(self._data, *place) for key, place in manifest["arrays"].items()}
        self.versions, self.id_digests = arrays["versions"], arrays["id_digests"]
        self.record_counts, self.sizes = arrays["record_counts"], arrays["sizes"]
        """Per video. A size is what `size_of` gives."""
        # A memoryview gives single numbers several times as fast as an array.
        self.videos, self.tracks, self.successors = (arrays[key].data for key in ("videos", "tracks", "successors"))
        self.starts, self.ends = arrays["starts"].data, arrays["ends"].data
        self._text_bounds, self._first_text = arrays["text_bounds"].data, manifest["arrays"]["texts"][2]
        self._first_id = len(self._text_bounds) - 1 - len(self.versions)
        self._searcher = _searcher_of(files)
        self.count = self._searcher.doc_freq

    def is_intact(self) -> bool:
        """Tell whether the files have kept their size. Reading a mapped file that was cut short kills the process."""
        for path, stamp in self._stamps.items():
            with suppress(OSError):  # a mapping outlives its file
                if (now := stamp_of(path)).inode == stamp.inode and now.size != stamp.size:
                    return False
        return True

    def text(self, document: int) -> str:
        bounds, first = self._text_bounds, self._first_text
        return self._data[first + bounds[document] : first + bounds[document + 1]].decode("utf-8", "surrogatepass")

    def tie_order(self, document: int) -> tuple[float, str, float, str, int]:
        """Return what orders equal matches: the minute in which their record begins, its video's id, and its start.

        So the first ones are from many videos, and yet a video's documents lie in runs, which a filter skips to.
        """
        start = self.starts[document]
        return start // _TIE_SECONDS, self.text(self._first_id + self.videos[document]), start, self.kind, document

    def best(self, query: Query, limit: int) -> list[tuple[float, tantivy.DocAddress]]:
        return self._searcher.search(query, limit, False).hits

    def one_edit_from(self, term: str) -> list[str]:
        return self._spellings(Query.fuzzy_term_query(_SCHEMA, "spelling", term))

    def shaped_like(self, term: str) -> list[str]:
        return self._spellings(having("shape", shape_of(term)))

    def compounds_spelling(self, term: str) -> list[str]:
        """Return the compounds that have just these letters, with spaces between their terms."""
        return self._spellings(having("joined", term)) if self.count("joined", term) else []

    def containing(self, letters: str) -> list[str]:
        """Return the terms that have these letters in a row. Only a part of text on screen has any."""
        if self.kind not in WRITTEN:
            return []
        found = self._spellings(having_all([having("grams", gram) for gram in _grams(letters)]))
        return [term for term in found if letters in term]

    def _spellings(self, query: Query) -> list[str]:
        return [self.text(hit.doc) for _, hit in self.best(Query.const_score_query(query, 1), _MOST_SPELLINGS)]


def _searcher_of(files: Mapping[str, io.FileIO]) -> tantivy.Searcher:
    """Open an index through a private folder of links, since tantivy takes a lock in the folder that it reads."""
    with tempfile.TemporaryDirectory(prefix="framebank-words-") as folder:
        for name, file in files.items():
            file.seek(0)
            os.symlink(f"/dev/fd/{file.fileno()}", os.path.join(folder, name))
        index = tantivy.Index.open(folder)
        index.config_reader("manual")
        return index.searcher()


def size_of(transcript: Transcript) -> int:
    """Return a measure of the time and memory that indexing a transcript takes, in characters."""
    return 20 + sum(20 + len(record.text) for record in transcript.records)


def write_part(folder: Path, transcripts: Sequence[tuple[int, int, Transcript]]) -> dict[str, Any]:
    """Write the files of a part into an empty folder, and return its manifest.

    Each transcript comes after its version and the digest of its video's id.
    """
    versions, id_digests, ordered = zip(*sorted(transcripts, key=lambda found: found[2].video), strict=True)
    kind, records = ordered[0].kind, [record for transcript in ordered for record in transcript.records]
    record_counts = np.array([len(transcript.records) for transcript in ordered], np.int64)
    videos = np.repeat(np.arange(len(ordered), dtype=np.int32), record_counts)
    starts, ends = np.array([record.start for record in records]), np.array([record.end for record in records])
    tracks = codes_of([record.track for record in records]).astype(np.int32)
    order = np.argsort(starts // _TIE_SECONDS, kind="stable")
    successors = np.append(np.argsort(order), -1)[_successors(videos, tracks, starts, ends)[order]].astype(np.int32)
    texts = [records[n].text for n in order.tolist()]
    texts += _write_index(folder, kind, texts, videos[order].tolist(), successors.tolist())
    encoded = [text.encode("utf-8", "surrogatepass") for text in (*texts, *(found.video for found in ordered))]
    arrays = {
        "versions": np.array(versions, np.int64),
        "id_digests": np.array(id_digests, np.int64),
        "record_counts": record_counts,
        "sizes": np.array(list(map(size_of, ordered)), np.int64),
        "starts": starts[order],
        "ends": ends[order],
        "text_bounds": bounds_of(np.fromiter(map(len, encoded), np.int64)),
        "videos": videos[order],
        "tracks": tracks[order],
        "successors": successors,
        "texts": np.frombuffer(b"".join(encoded), np.uint8),
    }
    places = {}
    with (folder / _ARRAYS).open("wb") as file:
        for key, values in arrays.items():
            places[key] = values.dtype.str, len(values), file.tell()
            file.write(values.data)
    checksums = {path.name: digest(path.read_bytes()) for path in folder.iterdir() if not path.name.startswith(".")}
    return {"format": FORMAT, "kind": kind, "arrays": places, "checksums": checksums}


def _successors(videos: np.ndarray, tracks: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return for each record the one that its words run over into, or -1. A video's records are in order of time."""
    in_tracks = np.lexsort((tracks, videos))
    one, following = in_tracks[:-1], in_tracks[1:]
    goes_on = (videos[one] == videos[following]) & (tracks[one] == tracks[following])
    goes_on &= starts[following] - ends[one] <= RUN_OVER_SECONDS
    successors = np.full(len(videos), -1)
    successors[one[goes_on]] = following[goes_on]
    return successors


def _write_index(folder: Path, kind: str, texts: list[str], videos: list[int], successors: list[int]) -> list[str]:
    """Write tantivy's files, and return the spellings whose documents follow those of the records."""
    writer = tantivy.Index(_SCHEMA, str(folder)).writer(_WRITER_BYTES, 1)
    folded, vocabulary = [" ".join(terms_of(text)) for text in texts], set[str]()
    for number, own in enumerate(folded):
        document = tantivy.Document()
        if window := own.split():
            vocabulary.update(window)
            length, following = len(window) + RUN_OVER_TERMS, successors[number]
            while following >= 0 and len(window) < length:
                window += folded[following].split()
                following = successors[following]
            del window[length:]
            pairs = list(map(pair, itertools.pairwise(window)))
            document.add_text("own", f"{own} {' '.join(pairs[: length - RUN_OVER_TERMS])}")
            document.add_text("window", " ".join(window))
            document.add_text("pairs", " ".join(pairs))
            document.add_text("video", f"{videos[number]}{' early' * (number * EARLY_SHARE < len(texts))}")
        writer.add_document(document)
    spellings = sorted(term for term in vocabulary if len(term) in _SPELT_LENGTHS and not term.isdigit())
    for term in spellings:
        document = tantivy.Document()
        document.add_text("spelling", term)
        document.add_text("shape", shape_of(term))
        if kind in WRITTEN:
            document.add_text("grams", " ".join(_grams(term)))
        writer.add_document(document)
    for compound in sorted(compounds_in(texts)):
        spellings.append(" ".join(compound))
        writer.add_document(tantivy.Document(joined="".join(compound)))
    writer.commit()
    writer.wait_merging_threads()
    assert len(json.loads((folder / "meta.json").read_bytes())["segments"]) <= 1
    return spellings


def _grams(letters: str) -> Iterator[str]:
    return (letters[first : first + _GRAM] for first in range(len(letters) - _GRAM + 1))
