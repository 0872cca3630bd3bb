"""From the marked-up text of a cue to its plain lines. Each pattern stops at a bracket, so none is quadratic."""

import html
import re

_TAG = re.compile(r"<(/?)([A-Za-z][\w:-]*+)([.\s/][^<>]*+)?>")
_WITH_ANY_TEXT = ("v", "lang", "font")
_FORMATTING = {"i", "b", "u", "s", "c", "ruby", "rt", "rb", "span", "br", "em", "strong", "p", "div", *_WITH_ANY_TEXT}
WORD_TIME = re.compile(r"<(?:\d++:)?\d\d:\d\d[.,]\d++>")
# A reading beside a Japanese word would split the sentence, so it goes with its tags.
_HIDDEN = re.compile(
    rf"{WORD_TIME.pattern}|<!--[^<>]*+>|<r[tp]>[^<>]*+(?:</r[tp]>)?|\{{(?:\\|[YyCcFfSsPp]:)[^{{}}]*+\}}"
)
_ENTITY = re.compile(r"&#?\w{1,32};")
# SRT that was converted from ASS has these too. A Windows path is let off.
_ASS_SPACE_IN_SRT = re.compile(r"(?<!\b[CD]:)\\([Nh])")
_ASS_SPACE = re.compile(r"\\([Nnh])")
_ASS_BLOCK = re.compile(r"(?<!\\)\{([^{}]*+)\}")
_ASS_BRACE = re.compile(r"\\([{}])")
_DRAWING = re.compile(r"\\p0*+([1-9]?)(?![a-z])")
_INVISIBLE = re.compile(
    r"\x1b\[[\d;]*+m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]"
)


def plain_lines(text: str) -> list[str]:
    """Return the lines of an SRT or WebVTT cue. One with no words is empty."""
    return _lines(_ASS_SPACE_IN_SRT.sub(_space, text))


def plain_ass_lines(text: str) -> list[str]:
    """Return the lines of an ASS event, without its override codes, comments and drawings."""
    shown, is_drawing = [], False
    for position, part in enumerate(_ASS_BLOCK.split(text)):
        if position % 2:
            is_drawing = bool(scales[-1]) if (scales := _DRAWING.findall(part)) else is_drawing
        elif not is_drawing:
            shown.append(part)
    return _lines(_ASS_BRACE.sub(r"\1", _ASS_SPACE.sub(_space, "".join(shown))))


def _space(code: re.Match[str]) -> str:
    return " " if code[1] == "h" else "\n"


def _lines(text: str) -> list[str]:
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _without_tags(_HIDDEN.sub("", text)))
    return [" ".join(line.split()) for line in _INVISIBLE.sub("", text).split("\n")]


def _without_tags(text: str) -> str:
    """Drop the tags that format text, and others that are closed. `<laughs>` and `a <b or c> d` are words."""
    closed = {name.lower() for slash, name, _ in _TAG.findall(text) if slash}

    def replacement(tag: re.Match[str]) -> str:
        name, rest = tag[2].lower(), (tag[3] or "").strip(" /")
        has_words = rest and rest[0] != "." and "=" not in rest and name not in _WITH_ANY_TEXT
        if name in closed or "=" in rest or (name in _FORMATTING and not has_words):
            return "\n" if name == "br" else ""
        return tag[0]

    return _TAG.sub(replacement, text)
