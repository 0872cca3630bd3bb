"""Comparing two readings: one line read twice, a clock that has ticked, or a ticker that has moved on."""

import functools
import re
from difflib import SequenceMatcher

_MISREAD_SHARE = 0.2
_ALIKE_SHARE = 0.6
_LEAST_OVERLAP = 8
_TIME = re.compile(r"\d[:.]\d\d")


@functools.lru_cache(4096)
def letters_of(text: str) -> str:
    """Return a text without what readings often differ in: spaces, signs and case."""
    return "".join(filter(str.isalnum, text.casefold()))


def may_be_misread(first: str, second: str) -> bool:
    """Tell whether two texts differ only in a few single characters, and in no number."""
    first, second = letters_of(first), letters_of(second)
    matcher = SequenceMatcher(None, first, second, autojunk=False)
    if first == second or min(matcher.real_quick_ratio(), matcher.quick_ratio()) < 1 - _MISREAD_SHARE:
        return first == second
    edits = [(first[a:b], second[c:d]) for kind, a, b, c, d in matcher.get_opcodes() if kind != "equal"]
    is_slight = all(len(old + new) <= 3 and not (old.isdigit() and new.isdigit()) for old, new in edits)
    return is_slight and matcher.ratio() >= 1 - _MISREAD_SHARE


def are_alike(first: str, second: str) -> bool:
    return SequenceMatcher(None, letters_of(first), letters_of(second), autojunk=False).ratio() >= _ALIKE_SHARE


def is_mostly_within(part: str, whole: str) -> bool:
    part, whole = letters_of(part), letters_of(whole)
    blocks = SequenceMatcher(None, part, whole, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks if block.size > 1) >= 0.7 * len(part)


def is_part_of(part: str, whole: str) -> bool:
    """Tell whether a text is another with more letters around it. More digits would make another number."""
    part, whole = letters_of(part), letters_of(whole)
    return part in whole and any(map(str.isalpha, whole.replace(part, "", 1)))


def are_one_counter(first: str, second: str) -> bool:
    """Tell whether two texts differ only in digits, and are times or mostly numbers."""
    first_words, second_words = (re.sub(r"\d", "", letters_of(text)) for text in (first, second))
    is_numeric = _TIME.search(second) or 2 * len(second_words) <= len(letters_of(second))
    return first_words == second_words and bool(is_numeric)


def scrolled(text: str, later: str) -> str | None:
    """Return a ticker's text with what a later reading adds, or None if that does not begin as the text ends."""
    first, second, size = SequenceMatcher(None, text, later, autojunk=False).find_longest_match()
    if size < max(3, min(_LEAST_OVERLAP, len(text) - 2, len(later) - 2)):
        return None
    ending = text[max(first - second, 0) :]
    if SequenceMatcher(None, ending, later[: len(ending)], autojunk=False).ratio() < 1 - _MISREAD_SHARE:
        return None
    # The characters at the picture's edges are cut, so the two are joined in the middle of what they share.
    return text[: first + size // 2] + later[second + size // 2 :]
