"""Dividing text into terms: words without their case and accents, or single letters of scripts that have no spaces."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

# Korean has spaces, but its particles follow a word without one.
_SYLLABIC = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Bopomofo}\p{Yi}ーｰ〆"
_ALPHABETIC = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = r"[[\p{L}\p{N}\p{M}]--[\u02bc]]"
_UNSPACED = f"[[{_SYLLABIC}{_ALPHABETIC}]&&{_LETTER}]"
_SPACED = f"[{_LETTER}&&[^{_UNSPACED}]]"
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
_AS_HIRAGANA = {katakana: katakana - 0x60 for katakana in range(0x30A1, 0x30F7)}
# A number is one term with its separators, but without the commas between its thousands.
_SEPARATOR = re.compile(r"[.,:\uff0e](?<=\d.)(?=\d)")
_THOUSANDS = re.compile(r",(?=(?:\d\d,)?\d{3}(?!\d))")
JOINTS = "'\u2019\u02bc.-"
"""What may stand between the terms of one word."""
_JOINT, _JOINED_DIGITS = re.compile(rf"[{JOINTS}]\w"), re.compile(r"\d[^\w.,:]+\d")
_MOST_IN_A_COMPOUND = 6
_UNALIGNED = "\0"
_ASCII_FOLDED = bytes(ord(c.lower()) if c.isascii() and c.isalnum() else ord(" ") for c in map(chr, range(256)))
_LOOKALIKES = str.maketrans("01i58", "ollsb")


class _Patterns(NamedTuple):
    written: Any
    """A term as it stands in a text, where a syllable may be several code points."""
    folded: Any
    optional: Any
    syllabic: Any
    unspaced: Any


class _AlignedLetters(dict[int, str]):
    """By code point: a space, the one letter that it is in a term, or `_UNALIGNED` if its neighbours matter."""

    def __missing__(self, code: int) -> str:
        letter, folded = chr(code), _folded(chr(code))
        if _patterns().written.findall(f"a{letter}") == ["a"]:
            self[code] = " "
        elif len(folded) == 1 and len(folded[0]) == 1 and letter.isalnum() and not is_unspaced(folded[0]):
            self[code] = folded[0]
        else:
            self[code] = _UNALIGNED
        return self[code]


_ALIGNED_LETTERS = _AlignedLetters()


def terms_of(text: str) -> list[str]:
    if _UNALIGNED not in (aligned := _aligned(text)):
        return (_THOUSANDS.sub("", aligned) if "," in aligned else aligned).split()
    return list(itertools.chain.from_iterable(map(_folded, _patterns().written.findall(text))))


def spans_of(text: str, positions: Iterable[int]) -> list[tuple[int, int]]:
    """Return where in a text the terms begin and end that have these rising positions in `terms_of`."""
    if _UNALIGNED in (aligned := _aligned(text) + " "):
        found = [match for match in _patterns().written.finditer(text) for _ in _folded(match[0])]
        return [found[position].span() for position in positions]
    spans, rest, passed = [], aligned, 0
    for position in positions:
        rest, passed = rest.split(None, position - passed)[-1], position
        start = len(aligned) - len(rest)
        spans.append((start, aligned.index(" ", start)))
    return spans


def _aligned(text: str) -> str:
    """Fold a text letter by letter, which is quick, and right for most texts in alphabets."""
    aligned = text.encode().translate(_ASCII_FOLDED).decode() if text.isascii() else text.translate(_ALIGNED_LETTERS)
    if not _SEPARATOR.search(text):
        return aligned
    letters = list(aligned)
    for separator in _SEPARATOR.finditer(text):
        letters[separator.start()] = unicodedata.normalize("NFKD", separator[0])
    return "".join(letters)


def compounds_in(texts: Iterable[str]) -> set[tuple[str, ...]]:
    """Return the terms of each word that has several, such as `don't`, `COVID-19` and `U.S.`, but not `1-2`."""
    written = set(itertools.chain.from_iterable(map(str.split, filter(_JOINT.search, texts))))
    compounds = (terms_of(word) for word in written if _JOINT.search(word) and not _JOINED_DIGITS.search(word))
    return {tuple(terms) for terms in compounds if 1 < len(terms) <= _MOST_IN_A_COMPOUND}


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
    plain = unicodedata.normalize("NFC", _THOUSANDS.sub("", plain)).translate(_AS_HIRAGANA)
    # Whisper writes Mandarin now in traditional characters, and now in simplified ones.
    return tuple(patterns.folded.findall(_simplifier().convert(plain) if is_syllabic(plain) else plain))


@functools.cache
def _simplifier() -> Any:
    import opencc

    return opencc.OpenCC("t2s")


@functools.cache
def _patterns() -> _Patterns:
    import regex  # which a search of ASCII never needs

    syllable_tail = r"[\u3099\u309a\uff9e\uff9f\u1160-\u11ff\p{Variation_Selector}]"
    separator = _SEPARATOR.pattern
    written = rf"{_UNSPACED}{syllable_tail}*|{_SPACED}(?:[{_SPACED}\xad\u200c\u200d\u2060]|{separator})*"
    sources = written, f"{_UNSPACED}|{_SPACED}(?:{_SPACED}|{separator})*", _OPTIONAL, f"[{_SYLLABIC}]", _UNSPACED
    return _Patterns(*(regex.compile(source, regex.VERSION1) for source in sources))
