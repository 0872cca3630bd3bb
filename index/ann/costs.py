"""What a search costs with the index and without, so that it can take the faster way. Needs no FAISS.

The constants are nanoseconds on a core of an AMD EPYC (Zen 5); only their ratios matter. The choice goes by counted
work and never by a clock, so the same search gives the same hits each time.
"""

from typing import NamedTuple

import torch

from framebank.index.ann.description import IndexDescription
from framebank.index.ann.parameters import SearchParameters

# Exact search, per stored value: read for one query, converted for a batch, multiplied with each query of a batch,
# and checked where a process reads it for the first time.
_READ, _CONVERT, _MULTIPLY, _CHECK = 0.17, 0.25, 0.022, 0.2
_REDUCE_ROW = 3
# The index, per query.
_QUERY, _PART, _LIST, _CODE_BYTE, _CANDIDATE, _RESCORE = 700e3, 150e3, 1000, 0.1, 200, 0.4
# Loading it: importing FAISS, setting a part's lists up, and checking its files.
_IMPORT, _LOAD_LIST, _LOAD_BYTE = 100e6, 4000, 0.25
# Visited lists are read from memory, which more cores than these do not make faster.
_THREADS_FOR_MEMORY = 8
# The estimates are rough, and exact search misses nothing.
_CAUTION = 1.25
# For more than this share of all videos or shots, even their worst windows are candidates.
_DEEPEST_SHARE = 0.5


class Work(NamedTuple):
    """A search for `top` hits for each of some queries, in `share` of an index's rows, which have `width` values."""

    queries: int
    top: int
    share: float
    width: int
    is_long_lived: bool
    """Whether the process will search again, so that what it does only once does not count."""


def chosen_effort(manifest: IndexDescription, kind: str, work: Work, is_loaded: bool) -> SearchParameters | None:
    """Return the effort with which the index does the work, or None if exact search is about as fast or faster."""
    effort = scaled_effort(manifest, kind, work)
    if not effort or work.top > _DEEPEST_SHARE * work.share * manifest.units:
        return None
    loading = 0 if is_loaded or work.is_long_lived else loading_seconds(manifest)
    is_faster = _CAUTION * (loading + indexed_seconds(manifest, effort, work)) < exact_seconds(manifest, work)
    return effort if is_faster else None


def scaled_effort(manifest: IndexDescription, kind: str, work: Work) -> SearchParameters | None:
    """Return the effort that the work takes, or None if there is nothing to find."""
    tuned = manifest.efforts.get(kind) or manifest.efforts.get("picture")
    return tuned.scaled(work.top, min(1.0, work.share)) if tuned and work.share else None


def exact_seconds(manifest: IndexDescription, work: Work) -> float:
    """Estimate the time of scoring all the rows."""
    threads, rows = torch.get_num_threads(), work.share * manifest.rows
    one_by_one = work.queries * _READ / min(threads, _THREADS_FOR_MEMORY)
    per_value = min(one_by_one, (_CONVERT + work.queries * _MULTIPLY) / threads) + _CHECK * (not work.is_long_lived)
    return 1e-9 * rows * (per_value * work.width + work.queries * _REDUCE_ROW)


def indexed_seconds(manifest: IndexDescription, effort: SearchParameters, work: Work) -> float:
    """Estimate the time of scanning the codes and rescoring the candidates."""
    lists = min(effort.lists, manifest.lists)
    scanning = _CODE_BYTE * manifest.code_bytes * manifest.vectors * lists / manifest.lists
    parts = len(manifest.parts) * (_PART + _LIST * lists + _CANDIDATE * effort.candidates)
    return 1e-9 * work.queries * (_QUERY + scanning + parts + _RESCORE * effort.rows * work.width)


def loading_seconds(manifest: IndexDescription) -> float:
    """Estimate the time until a process can ask the index."""
    lists = _LOAD_LIST * manifest.lists * len(manifest.parts)
    return 1e-9 * (_IMPORT + lists + _LOAD_BYTE * manifest.code_bytes * manifest.vectors)
