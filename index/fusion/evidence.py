"""How much a match of words says for a video, on one scale for all queries. docs/results.md says what chose it.

With evidence of 1, a hit draws level with the best picture. A match's *surprise* is by how much its words together are
rarer than a word that only one record has, so it is below 0 if chance alone puts them side by side somewhere.
"""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from framebank.index.words.searcher import WordMatch

CLEAR_EVIDENCE = 0.4
"""From here on the words, and not the picture, say where in a video the hit is."""
LEAST_EVIDENCE = 0.02
"""A match with less is taken for chance."""
# All of a query's words in any order earn 0.6 of the points, and so do four of five in a row.
_NEARLY_ALL, _ALL = 0.5, 0.6
_OF_ALL, _OF_THE_VERY_WORDS = 1.1, 3.0
_WITH_OTHER_PLURALS = 0.5
# Some of a query's words only tip the balance between pictures that are about as good.
_PER_SURPRISE, _SURPRISE_OF_CHANCE, _MOST_OF_SOME = 0.05, 1.5, 0.35


def evidence_of(match: "WordMatch", records: int) -> float:
    """Return from 0 to 3 for a plain text's match in a store of so many records."""
    from framebank.index.words.matching import EXACT, PARTIAL

    base, width = EXACT if match.share == 1 else PARTIAL
    points, of_one_record = (match.score - base) / width, math.log((max(records, 1) + 1) / 1.5)
    surprise = match.rarity - of_one_record
    credibility = _ramp(surprise, -2, 1)
    if math.isclose(points, 1):
        # A name or a topic may come up in many records, but not in as large a share of them as an everyday word.
        credibility = max(_ramp(match.rarity / of_one_record, 0.2, 0.5), _ramp(surprise, -4, -2))
    of_all = _OF_ALL * _ramp(points, _NEARLY_ALL, _ALL) + (_OF_THE_VERY_WORDS - _OF_ALL) * _ramp(points, _ALL, 1)
    of_all *= _WITH_OTHER_PLURALS if match.has_other_plurals else 1
    return max(credibility * of_all, min(_PER_SURPRISE * (surprise - _SURPRISE_OF_CHANCE), _MOST_OF_SOME))


def _ramp(value: float, low: float, high: float) -> float:
    """Rise from 0 at `low` to 1 at `high`."""
    return min(max((value - low) / (high - low), 0), 1)
