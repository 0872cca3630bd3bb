"""What a search costs with the index and without, so that it can take the faster way. Needs no FAISS.

The constants are nanoseconds on a core of an AMD EPYC (Zen 5); only their ratios matter. The choice goes by counted
work and never by a clock, so the same search gives the same hits each time.
"""

from typing import NamedTuple

import torch

from framebank.index.ann.description import IndexDescription, SearchParameters

# Exact search, per stored value: read for one query, converted for a batch, multiplied with each query of a batch,
# and checked where a process reads it for the first time.
_READ, _CONVERT, _MULTIPLY, _CHECK = 0.17, 0.25, 0.022, 0.2
_REDUCE_ROW = 3
# The index, per query.
_QUERY, _SUBINDEX, _LIST, _CODE_BYTE, _CANDIDATE, _RESCORE = 700e3, 150e3, 1000, 0.1, 200, 0.4
# Loading it: importing FAISS, setting a sub-index's lists up, and checking its files.
_IMPORT, _LOAD_LIST, _LOAD_BYTE = 100e6, 4000, 0.25
# Visited lists are read from memory, which more cores than these do not make faster.
_THREADS_FOR_MEMORY = 8
# The estimates are rough, and exact search misses nothing.
_CAUTION = 1.25
# A search for more than this share of all videos or shots is exact, since even poor windows would be candidates.
_DEEPEST_SHARE = 0.5


class Work(NamedTuple):
    """A search for `top` hits for each of some queries, in `share` of an index's rows, which have `width` values."""

    queries: int
    top: int
    share: float
    width: int
    is_long_lived: bool
    """Whether the process will search again, so that what it does only once does not count."""


def chosen_parameters(description: IndexDescription, kind: str, work: Work, is_loaded: bool) -> SearchParameters | None:
    """Return the parameters to search the index with, or None if exact search is about as fast or faster."""
    parameters = scaled_parameters(description, kind, work)
    if not parameters or work.top > _DEEPEST_SHARE * work.share * description.units:
        return None
    loading = 0 if is_loaded or work.is_long_lived else loading_seconds(description)
    is_faster = _CAUTION * (loading + indexed_seconds(description, parameters, work)) < exact_seconds(description, work)
    return parameters if is_faster else None


def scaled_parameters(description: IndexDescription, kind: str, work: Work) -> SearchParameters | None:
    """Return the tuned parameters, scaled to this search, or None if there is nothing to find."""
    tuned = description.parameters.get(kind) or description.parameters.get("picture")
    return tuned.scaled(work.top, min(1.0, work.share)) if tuned and work.share else None


def exact_seconds(description: IndexDescription, work: Work) -> float:
    """Estimate the time of scoring all the rows."""
    threads, rows = torch.get_num_threads(), work.share * description.rows
    one_by_one = work.queries * _READ / min(threads, _THREADS_FOR_MEMORY)
    per_value = min(one_by_one, (_CONVERT + work.queries * _MULTIPLY) / threads) + _CHECK * (not work.is_long_lived)
    return 1e-9 * rows * (per_value * work.width + work.queries * _REDUCE_ROW)


def indexed_seconds(description: IndexDescription, parameters: SearchParameters, work: Work) -> float:
    """Estimate the time of scanning the codes and rescoring the candidates."""
    lists = min(parameters.lists, description.lists)
    scanning = _CODE_BYTE * description.code_bytes * description.vectors * lists / description.lists
    subindexes = len(description.subindexes) * (_SUBINDEX + _LIST * lists + _CANDIDATE * parameters.candidates)
    return 1e-9 * work.queries * (_QUERY + scanning + subindexes + _RESCORE * parameters.rows * work.width)


def loading_seconds(description: IndexDescription) -> float:
    """Estimate the time until a process can ask the index."""
    lists = _LOAD_LIST * description.lists * len(description.subindexes)
    return 1e-9 * (_IMPORT + lists + _LOAD_BYTE * description.code_bytes * description.vectors)
