"""The base class of users' scorers. This module imports no torch, so a wrong call is refused at once."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from framebank.errors import UsageError
from framebank.index.scoring.hits import Hit
from framebank.spelling import option


class Scorer(ABC):
    """Scores videos for a text by something other than their vectors, such as the words that are said in them.

    A search adds these scores to the models' as a bonus, before any reranking. Their unit does not matter: for each
    query, the best hit gains `weight` times the range of the models' scores, and the other hits gain in proportion.
    A video that is not a hit keeps the models' score.
    """

    weight: float = 1.0
    """How much the scorer counts, where all the models together count 1. With 0 it is never called."""

    @abstractmethod
    def search(self, store: str, query: str) -> Iterable[Hit]:
        """Return or yield a `Hit.of(video, score)` for each match, in any order. `framebank.open` takes `store`.

        A higher score is better, and 0 is no match. Of several hits in one video or shot, the best counts. A hit's
        span, if it has one, replaces the models' span. Where shots are searched, a hit counts for the shot that it
        names, or else for the shots that its span overlaps, or else for all shots of its video.

        Hits are ignored if `ids` or `where` exclude them, or the searched features lack them. The models score every
        other hit exactly, so in a large store return only the best few thousand.

        It is called once for each query, and always in the process that asks for the search, even with Ray.
        """


def check_scorers(scorers: Sequence[Scorer]) -> None:
    """Refuse anything but a list of scorers with usable weights."""
    if not isinstance(scorers, Sequence) or not all(isinstance(scorer, Scorer) for scorer in scorers):
        raise UsageError(f"{option('scorers')} takes a list of instances of `Scorer`, not {scorers!r:.200}")
    for scorer in scorers:
        if not is_finite_from_zero(scorer.weight):
            raise UsageError(f"{name_of(scorer)}: its weight must be a number from 0 up, not {scorer.weight!r:.200}")


def name_of(scorer: Scorer) -> str:
    """Name a scorer in a message."""
    return f"the scorer {type(scorer).__name__}"


def is_finite_from_zero(value: object) -> bool:
    """Tell whether a value is a number that can be a weight, a score or a time."""
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
