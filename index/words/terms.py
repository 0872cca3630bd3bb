"""Dividing text into terms: words without their case and accents, or single letters of scripts that have no spaces."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

# Korean has spaces, but its particles follow a word without one.
_SYLLABIC = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Bopomofo}\p{Yi}ーｰ〆"
_ALPHABETIC = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = r"[[\p{L}\p{N}\p{M}]--[\u02bc]]"
_UNSPACED = f"[[{_SYLLABIC}{_ALPHABETIC}]&&{_LETTER}]"
_SPACED = f"[{_LETTER}--{_UNSPACED}]"
# What a writer may leave out: accents, the vowel marks of Hebrew and Arabic, the tatweel, and what cannot be seen.
# The marks of other scripts are letters.
_OPTIONAL = (
    r"[[\p{M}&&[\u0300-\u036f\u0483-\u0489\u0591-\u06ff\u08d3-\u08ff\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff]]"
    r"\u0640\p{Default_Ignorable_Code_Point}]"
)
# Letters that Unicode does not take apart, and those that Arabic and Persian keyboards write differently.
_PLAIN_LETTERS = str.maketrans(
    dict(zip("øłđðħŧıٱىیک", "olddhti\u0627\u064a\u064a\u0643", strict=True)) | {"æ": "ae", "œ": "oe", "þ": "th"}
)
_ASCII_TERM = re.compile("[0-9A-Za-z]+")
_ASCII_FOLDED = bytes(ord(c.lower()) if _ASCII_TERM.match(c) else ord(" ") for c in map(chr, range(256)))
_LOOKALIKES = str.maketrans("01i58", "ollsb")


class _Patterns(NamedTuple):
    written: Any
    """A term as it stands in a text, where a syllable may be several code points."""
    folded: Any
    optional: Any
    syllabic: Any
    unspaced: Any


def terms_of(text: str) -> list[str]:
    if text.isascii():
        return text.encode().translate(_ASCII_FOLDED).decode().split()
    return list(itertools.chain.from_iterable(map(_folded, _patterns().written.findall(text))))


def spans_of(text: str, positions: Sequence[int]) -> list[tuple[int, int]]:
    """Return where in a text the terms begin and end that have these rising positions in `terms_of`."""
    if text.isascii():
        found = list(itertools.islice(_ASCII_TERM.finditer(text), positions[-1] + 1 if positions else 0))
    else:
        found = [match for match in _patterns().written.finditer(text) for _ in _folded(match[0])]
    return [found[position].span() for position in positions]


def is_unspaced(term: str) -> bool:
    """Tell whether a term is a letter of a script in which spaces do not show where words end."""
    return not term.isascii() and bool(_patterns().unspaced.match(term))


def is_syllabic(term: str) -> bool:
    """Tell whether a term is Chinese, Japanese or Korean, where two letters are often a word."""
    return not term.isascii() and bool(_patterns().syllabic.match(term))


def shape_of(term: str) -> str:
    """Return what a term has in common with those that look like it, such as `fl00d` with `flood`."""
    return term.translate(_LOOKALIKES).replace("rn", "m").replace("vv", "w")


@functools.lru_cache(1 << 16)
def _folded(written: str) -> tuple[str, ...]:
    """Return the terms that a written one stands for: nearly always one, but two for `½`."""
    patterns = _patterns()
    plain = patterns.optional.sub("", unicodedata.normalize("NFKD", written)).casefold().translate(_PLAIN_LETTERS)
    return tuple(patterns.folded.findall(unicodedata.normalize("NFC", plain)))


@functools.cache
def _patterns() -> _Patterns:
    import regex  # which a search of ASCII never needs

    syllable_tail = r"[\u3099\u309a\uff9e\uff9f\u1160-\u11ff\p{Variation_Selector}]"
    written = rf"{_UNSPACED}{syllable_tail}*|{_SPACED}[{_SPACED}\xad\u200c\u200d\u2060]*"
    sources = written, f"{_UNSPACED}|{_SPACED}+", _OPTIONAL, f"[{_SYLLABIC}]", _UNSPACED
    return _Patterns(*(regex.compile(source, regex.VERSION1) for source in sources))
