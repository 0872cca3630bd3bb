"""Which stored terms may stand for a typed one."""

import itertools
from collections.abc import Sequence
from functools import partial

from framebank.index.words.part import Part, pair
from framebank.index.words.query import COMMON_WORDS, WordQuery
from framebank.index.words.terms import is_unspaced

# The fewest letters for: digits in place of letters, any one wrong letter, and two words without their space.
_LOOKALIKE_LETTERS, _EDITED_LETTERS, _JOINED_LETTERS = 4, 5, 6
# A term that has only a letter or two more is another form of the word, and not two words.
_OTHER_WORD_LETTERS = 3
_PLURALS = [("", "s"), ("y", "ies"), *((end, f"{end}es") for end in ("s", "x", "ch", "sh", "o"))]
_ENDINGS = _PLURALS + [(plural, singular) for singular, plural in _PLURALS]
_NOUN_LETTERS = 3
# A longer text has enough other words to be found by.
_TOPIC_WORDS = 3


def near_terms(query: WordQuery, parts: Sequence[Part]) -> dict[str, set[str]]:
    """Return the other spellings of those of a query's terms that have any. A compound has spaces in it."""
    near = {
        term: {other for part in parts for other in _misreadings(term, part) + part.compounds_spelling(term)}
        for term in set(query.terms)
    }
    for first, second in itertools.pairwise(query.terms):
        if len(joined := first + second) < _JOINED_LETTERS or (first[-1] + second[0]).isdigit():
            continue
        for part in () if is_unspaced(first) or is_unspaced(second) else parts:
            found = [joined] * bool(part.count("own", joined)) + part.containing(joined)
            near[first].update(found)
            near[second].update(found)
    return {term: others for term, found in near.items() if (others := found - {term})}


def with_stored_plurals(query: WordQuery, parts: Sequence[Part]) -> WordQuery:
    """Return a short query with an English singular for a plural, or the reverse, where the parts have only that.

    A word is replaced too if only the other form is beside its neighbours. An unchanged query is returned itself.
    """
    if len(query.words) > _TOPIC_WORDS:
        return query

    def presence(term: str, form: str) -> int:
        links = (pair([form if one == term else one for one in link]) for link in query.links if term in link)
        return sum(any(part.count("own", wanted) for part in parts) for wanted in (form, *links))

    for term in [word.terms[0] for word in query.words if len(word.terms) == 1]:
        forms = {term.removesuffix(old) + new for old, new in _ENDINGS if term.endswith(old)} - set(query.terms)
        nouns = sorted(form for form in forms - COMMON_WORDS if min(len(form), len(term)) >= _NOUN_LETTERS)
        if (best := max([term, *nouns], key=partial(presence, term))) != term:
            query = query.with_term(term, best)
    return query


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
