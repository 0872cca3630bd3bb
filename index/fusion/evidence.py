"""How much a match of words says for a video, on one scale for all queries. docs/results.md says what chose it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from framebank.index.words.searcher import WordMatch

MOST_EVIDENCE = 2.0
"""That of a whole query, word for word. With 1, a hit draws level with the best picture."""
CLEAR_EVIDENCE = 0.3
"""From here on the words, and not the picture, say where in a video the hit is."""
LEAST_EVIDENCE = 0.02
"""A match with less is taken for chance."""
_STEEPNESS = 4


def evidence_of(match: "WordMatch") -> float:
    """Return from 0 to `MOST_EVIDENCE`, by how much of the query is there. It never falls as the score rises."""
    return MOST_EVIDENCE * match.score**_STEEPNESS
