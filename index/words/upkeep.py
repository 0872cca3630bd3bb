"""Bringing a store's word index up to date ahead of a search."""

import logging
from typing import NamedTuple

from framebank.errors import FramebankError
from framebank.index.words.part_files import PartFiles
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.transcripts import Transcripts

log = logging.getLogger("framebank")


class IndexedWords(NamedTuple):
    records: int
    added_videos: int
    """The transcripts that no usable part had."""
    parts: int
    bytes: int


def index_words(store: Store, rebuilds: bool = False) -> IndexedWords:
    """Index all words of a snapshot, and leave none in the index that the snapshot lacks."""
    transcripts, parts, added = Transcripts(store), [], 0
    for folder in transcripts.folders:
        files = PartFiles(transcripts, folder)
        parts += [part for part, _ in files.covering(purges=True, rebuilds=rebuilds)]
        added += files.added_videos
    records = sum(len(part.starts) for part in parts)
    return IndexedWords(records, added, len(parts), sum(part.size_bytes for part in parts))


def prepare_word_search(store: Store) -> None:
    """Index what a job has added, so that the first search is quick. A failure costs only that search's time."""
    try:
        store.refresh()
        transcripts = Transcripts(store)
        for folder in transcripts.folders:
            PartFiles(transcripts, folder).covering()
    except (OSError, FramebankError) as error:
        log.warning("the words were not indexed, which the first search will do: %s", error)


def purge_words(store: Store) -> None:
    """Take the words of removed and replaced videos out of the index, where there is one."""
    transcripts = Transcripts(store)
    for folder in transcripts.folders if transcripts else ():
        if (files := PartFiles(transcripts, folder)).exist():
            files.covering(purges=True)
