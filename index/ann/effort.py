"""How much of an index a search goes through."""

import math
from dataclasses import dataclass, replace

# To reach n times as deep into the ranking, n to this power times the lists are visited.
_LISTS_BY_DEPTH = 0.35
# Fewer hits save less than in proportion, since the codes' errors stay as large. These are powers too.
_FEWER_LISTS, _FEWER_CANDIDATES = 0.1, 0.6


@dataclass(frozen=True)
class Effort:
    """What a search spends for `top` hits: the lists that it visits, and the candidates that it asks each part for.

    A candidate is rescored if its approximate score is within `margin` both of its unit's best and of the last hit's.
    """

    top: int
    lists: int
    candidates: int
    margin: float
    rows: float = 0.0
    """The mean number of rows that are rescored. This and the next two are measured."""
    recall: float = 0.0
    misplaced: float = 0.0
    """The share of the hits that lack their best window, so that their score and span are those of another."""

    def scaled(self, top: int, share: float = 1.0) -> "Effort":
        """Return the effort for another number of hits, among the `share` of the rows that a filter keeps."""
        depth = top / self.top / share
        growth = share * (depth if depth > 1 else depth**_FEWER_CANDIDATES)
        lists = math.ceil(self.lists * depth ** (_LISTS_BY_DEPTH if depth > 1 else _FEWER_LISTS))
        rows = self.rows * max(top / self.top, (top / self.top) ** _FEWER_CANDIDATES)
        return replace(self, top=top, lists=lists, candidates=math.ceil(self.candidates * growth), rows=rows)

    def deeper(self, factor: float) -> "Effort":
        """Return the effort for the same hits, where they take `factor` times the candidates."""
        lists = math.ceil(self.lists * factor**_LISTS_BY_DEPTH)
        return replace(self, lists=lists, candidates=math.ceil(self.candidates * factor))
