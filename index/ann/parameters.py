"""How much of an index a search goes through."""

import math
from dataclasses import dataclass, replace

# To reach n times as deep into the ranking, n to this power times the lists are visited.
_LISTS_BY_DEPTH = 0.35
# Fewer hits save candidates less than in proportion, and no lists. They need wider margins, since the best vectors are
# the ones that the codes fit worst. These are powers too.
_FEWER_CANDIDATES, _WIDER_MARGINS = 0.5, -0.1


@dataclass(frozen=True)
class SearchParameters:
    """What a search spends for `top` hits: the lists that it visits, and the candidates that it asks each part for.

    A candidate is rescored if its approximate score is within `margin` of the last hit's, and within `unit_margin` of
    the best of its own unit.
    """

    top: int
    lists: int
    candidates: int
    margin: float
    unit_margin: float
    rows: float = 0.0
    """The mean number of rows that are rescored. This and the next two are measured."""
    recall: float = 0.0
    misplaced: float = 0.0
    """The share of the hits that lack their best window, so that their score and span are those of another."""

    def scaled(self, top: int, share: float = 1.0) -> "SearchParameters":
        """Return the effort for another number of hits, among the `share` of the rows that a filter keeps."""
        depth, more_hits = top / self.top / share, top / self.top
        widening = min(depth, 1) ** _WIDER_MARGINS
        return replace(
            self,
            top=top,
            lists=math.ceil(self.lists * max(depth, 1) ** _LISTS_BY_DEPTH),
            candidates=math.ceil(self.candidates * share * max(depth, depth**_FEWER_CANDIDATES)),
            margin=self.margin * widening,
            unit_margin=self.unit_margin * widening,
            rows=self.rows * max(more_hits, more_hits**_FEWER_CANDIDATES),
        )

    def deeper(self, factor: float) -> "SearchParameters":
        """Return the effort for the same hits, where they take `factor` times the candidates."""
        lists = math.ceil(self.lists * factor**_LISTS_BY_DEPTH)
        return replace(self, lists=lists, candidates=math.ceil(self.candidates * factor))
