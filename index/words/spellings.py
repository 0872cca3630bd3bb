"""Which stored terms may be a typed one that was misread."""

import itertools
from collections.abc import Sequence

from framebank.index.words.part import Part
from framebank.index.words.query import WordQuery
from framebank.index.words.terms import is_unspaced

# The fewest letters for: digits in place of letters, any one wrong letter, and two words without their space.
_LOOKALIKE_LETTERS, _EDITED_LETTERS, _JOINED_LETTERS = 4, 5, 6
# A term that has only a letter or two more is another form of the word, and not two words.
_OTHER_WORD_LETTERS = 3


def near_terms(query: WordQuery, parts: Sequence[Part]) -> dict[str, set[str]]:
    """Return the other spellings of those of a query's terms that have any."""
    near = {term: {other for part in parts for other in _misreadings(term, part)} for term in set(query.terms)}
    for first, second in itertools.pairwise(query.terms):
        if len(joined := first + second) < _JOINED_LETTERS or (first[-1] + second[0]).isdigit():
            continue
        for part in () if is_unspaced(first) or is_unspaced(second) else parts:
            found = [joined] * bool(part.count("own", joined)) + part.containing(joined)
            near[first].update(found)
            near[second].update(found)
    return {term: others for term, found in near.items() if (others := found - {term})}


def _misreadings(term: str, part: Part) -> list[str]:
    if len(term) < _LOOKALIKE_LETTERS or term.isdigit():
        return []
    found, has_digit = part.shaped_like(term), any(map(str.isdigit, term))
    if has_digit:
        return found
    if len(term) < _EDITED_LETTERS:
        return [other for other in found if any(map(str.isdigit, other))]
    longer = (other for other in part.containing(term) if len(other) >= len(term) + _OTHER_WORD_LETTERS)
    return (
        found
        + part.one_edit_from(term)
        + [other for other in longer if term in (other[: len(term)], other[-len(term) :])]
    )
