"""What a user's words ask for. Only quotation marks have a meaning; nothing else in the text is syntax."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tantivy

from framebank.errors import UsageError
from framebank.index.words.terms import JOINTS, is_syllabic, is_unspaced, spans_of, terms_of

MAX_CHARACTERS = 500
MAX_WORDS = 60
"""A quoted phrase counts as one word."""
COMMON_WORDS = frozenset(
    """a about am an and are as at be been but by can could did do does for from had has have he her here him his how i
    if in into is it its me my no not of on or our she should so than that the their them then there these they this
    those to was we were what when where which who why will with would you your""".split()  # noqa: SIM905
)
"""English words that say little, also in a store that is too small to show it."""

_QUOTE = re.compile('["“”„‟«»「」『』｢｣＂〝〞〟]')  # noqa: RUF001
_POSSESSIVES = {"'s", "\u2019s", "\u02bcs"}
# By whether the script is syllabic: the letters in a typical word, and in the shortest text that must be several words.
_WORD_LETTERS = {True: 2, False: 4}
_SENTENCE_LETTERS = {True: 8, False: 24}


class Word(NamedTuple):
    """Terms that must stand in a row: a plain word, which is mostly one term, or a quoted phrase."""

    terms: tuple[str, ...]
    position: int
    """That of its first term among all the terms that were typed."""
    is_quoted: bool = False


class WordQuery(NamedTuple):
    terms: list[str]
    words: list[Word]
    """Each word once."""
    positions: list[list[int]]
    """For each word, all positions at which it was typed."""
    links: list[tuple[str, str]]
    """The terms that were typed side by side, but not within one word. Finding them so adds to the score."""
    needed: int
    """How many of `words` are most of them. The quoted ones are always among those."""
    is_description: bool

    @classmethod
    def of(cls, text: str, is_description: bool = False) -> "WordQuery":
        """A description is never refused. It is cut at the limits, and may be left with no words."""
        if len(text) > MAX_CHARACTERS and not is_description:
            raise UsageError(f"the words to find may have {MAX_CHARACTERS} characters, and these have {len(text):,}")
        terms, typed = _words_in(text[:MAX_CHARACTERS], is_description)
        if is_description:
            typed = [word for word in typed if not all(map(_is_stop_word, word.terms))][:MAX_WORDS]
        elif not typed:
            raise UsageError(f"{text!r:.40} has no letter or digit to find")
        elif len(typed) > MAX_WORDS:
            raise UsageError(f"give at most {MAX_WORDS} words to find, not {len(typed)}, or put quotes around them")
        if len(typed) == len(terms) == 1:
            return cls(terms, typed, [[0]], [], 1, is_description)
        words = list({word.terms: word for word in sorted(typed, key=lambda word: word.is_quoted)}.values())
        edges = {edge for word in typed for edge in (word.position, word.position + len(word.terms))}
        edges -= {word.position + n for word in typed for n in range(1, len(word.terms))} | {0, len(terms)}
        links = list(dict.fromkeys((terms[edge - 1], terms[edge]) for edge in sorted(edges)))
        plain = sum(not word.is_quoted for word in words)
        needed = 1 if is_description else len(words) - max(plain - 1, 0) // 2
        positions = [[other.position for other in typed if other.terms == word.terms] for word in words]
        return cls(terms, words, positions, links, needed, is_description)

    def with_term(self, old: str, new: str) -> "WordQuery":
        def changed(terms: Sequence[str]) -> list[str]:
            return [new if term == old else term for term in terms]

        words = [word._replace(terms=tuple(changed(word.terms))) for word in self.words]
        links = [(first, second) for first, second in map(changed, self.links)]
        return self._replace(terms=changed(self.terms), words=words, links=links)


def _words_in(text: str, is_description: bool) -> tuple[list[str], list[Word]]:
    pieces = _QUOTE.split(text)
    if len(pieces) % 2 == 0:  # the last quotation mark has no partner
        pieces[-2:] = [" ".join(pieces[-2:])]
    terms: list[str] = []
    words: list[Word] = []
    for number, piece in enumerate(pieces):
        if not (found := terms_of(piece)):
            continue
        if number % 2:
            words.append(Word(tuple(found), len(terms), not is_description))
        else:
            spans = _plain_words(piece, found, is_description)
            words += [Word(tuple(found[first:stop]), len(terms) + first) for first, stop in spans]
        terms += found
    return terms, words


def _plain_words(text: str, terms: list[str], is_description: bool) -> Iterator[tuple[int, int]]:
    """Yield the positions of each word's first term and of the term after its last.

    Where the words of a sentence without spaces begin is unknown, so each run of a word's length counts as one.
    The `s` of a possessive is in no word, so it only adds to the score.
    """
    if text.isascii() and text.replace(" ", "").isalnum():
        yield from itertools.pairwise(range(len(terms) + 1))
        return
    gaps = ["", *(text[end:start] for (_, end), (start, _) in itertools.pairwise(spans_of(text, range(len(terms)))))]
    cuts = [n for n, gap in enumerate(gaps) if gap not in ("", *JOINTS)]
    for first, stop in itertools.pairwise([0, *cuts, len(terms)]):
        stop -= stop - first > 1 and gaps[stop - 1] + terms[stop - 1] in _POSSESSIVES
        width = stop - first
        if letters := list(filter(is_unspaced, terms[first:stop])):
            syllabic = is_syllabic(letters[0])
            if is_description or len(letters) >= _SENTENCE_LETTERS[syllabic]:
                width = min(width, _WORD_LETTERS[syllabic])
        yield from ((start, start + width) for start in range(first, stop - width + 1))


@functools.lru_cache(1 << 14)
def _is_stop_word(term: str) -> bool:
    return not _without_stop_words().analyze(term)


@functools.cache
def _without_stop_words() -> tantivy.TextAnalyzer:
    return tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.raw()).filter(tantivy.Filter.stopword("english")).build()
