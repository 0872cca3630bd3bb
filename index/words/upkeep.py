"""Bringing a store's word index up to date ahead of a search."""

import logging

from framebank.errors import FramebankError
from framebank.index.words.part_files import PartFiles
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.transcripts import Transcripts
from framebank.results import WordIndexReport

log = logging.getLogger("framebank")


def index_words(store: Store, rebuilds: bool = False) -> WordIndexReport:
    """Index all words of a snapshot, and leave none in the index that the snapshot lacks."""
    transcripts, parts, added = Transcripts(store), [], 0
    for folder in transcripts.folders:
        files = PartFiles(transcripts, folder)
        parts += [part for part, _ in files.covering(purges=True, rebuilds=rebuilds)]
        added += files.added_videos
    records, size_bytes = sum(len(part.starts) for part in parts), sum(part.size_bytes for part in parts)
    return WordIndexReport(records=records, added_videos=added, parts=len(parts), bytes=size_bytes)


def prepare_word_search(store: Store) -> None:
    """Index what a job has added, so that the first search is quick. A failure costs only that search's time."""
    try:
        store.refresh()
        transcripts = Transcripts(store)
        for folder in transcripts.folders:
            PartFiles(transcripts, folder).covering()
    except (OSError, FramebankError) as error:
        log.warning("the words were not indexed, which the first search will do: %s", error)


def purge_words(store: Store) -> bool:
    """Take the words of removed and replaced videos out of the index, if there is one. Tell whether that changed it."""
    transcripts, has_changed = Transcripts(store), False
    for folder in transcripts.folders if transcripts else ():
        files = PartFiles(transcripts, folder)
        if names := files.names(is_fresh=True):
            files.covering(purges=True)
            has_changed |= files.names(is_fresh=True) != names
    return has_changed
