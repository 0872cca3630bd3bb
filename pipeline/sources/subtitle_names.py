"""What the name of a subtitle file says: whose it is, its language, and whether it is speech."""

import functools
import re
import unicodedata
from typing import NamedTuple

READ_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
UNREAD_SUFFIXES = (
    *(".sub", ".sup", ".smi", ".sami", ".ttml", ".dfxp", ".itt", ".sbv", ".scc", ".stl", ".usf", ".lrc"),
    *(".srv1", ".srv2", ".srv3", ".json3"),
)
SUBTITLE_SUFFIXES = READ_SUFFIXES + UNREAD_SUFFIXES

NOT_SPEECH = {
    **dict.fromkeys(("chapter", "chapters"), "chapters"),
    **dict.fromkeys(("meta", "metadata"), "metadata"),
    **dict.fromkeys(("thumbnail", "thumbnails", "thumbs", "storyboard", "sprite", "sprites"), "thumbnails"),
    **dict.fromkeys(("description", "descriptions"), "descriptions"),
}
"""By the word in a file's name or header, what it holds instead."""
_LABELS = {
    *("sub", "subs", "subtitle", "subtitles", "caption", "captions", "transcript", "cc", "sdh", "hoh", "forced"),
    *("foreign", "default", "full", "signs", "songs", "commentary", "auto", "autogen", "generated", "asr", "whisper"),
    *("orig", "original", "und", "utf8", *NOT_SPEECH),
}
# Most codes of three letters are also words, so a name may have only those that stand for one of two, and these.
_LONGER_CODES = ("fil", "yue", "haw", "ceb", "ast", "ckb", "gsw", "kok", "mni")
_USUAL_NAMES = {"chs": "zh-Hans", "cht": "zh-Hant", "pob": "pt-BR", "farsi": "fa", "jp": "ja", "bengali": "bn"}
# Each costs the loading of a file.
_NAMED_IN_THEMSELVES = ("de", "fr", "es", "it", "pt", "nl", "pl", "sv", "da", "fi", "tr", "ru", "uk", "zh", "ja", "ko")
_NO_LANGUAGE = ("und", "mul", "zxx", "mis", "root")
_WORD = re.compile(r"[^\s._,()\[\]-]+")


class Tags(NamedTuple):
    """What the words between a video's name and a subtitle file's extension say."""

    language: str = ""
    holds: str = ""
    """What the file holds, if that is not speech."""
    begins_known: bool = True
    are_all_known: bool = True
    """Whether the words are languages and labels such as `forced`, as the rest of another video's name is not."""


@functools.lru_cache(4096)
def tags_in(text: str) -> Tags:
    """Read a text such as `pt-BR.forced`."""
    words, language, holds, are_known = _WORD.findall(text.lower()), "", "", []
    while words:
        word = words.pop(0)
        code = "" if word in _LABELS else _codes().get(unicodedata.normalize("NFC", word), "")
        if code and not language:
            language = _with_variants(code, words, text.lower())
        holds = holds or NOT_SPEECH.get(word, "")
        are_known.append(bool(code) or word in _LABELS)
    return Tags(language, holds, all(are_known[:1]), all(are_known))


def language_of(tag: str) -> str:
    """Return the usual code for a track's or a header's language, such as `fr` for `fre`, or nothing."""
    first, *rest = _WORD.findall(tag.lower()) or ["und"]
    code = _codes().get(first) or (first if re.fullmatch("[a-z]{3}", first) and first not in _NO_LANGUAGE else "")
    return code and _with_variants(code, rest, tag.lower())


def _with_variants(code: str, words: list[str], text: str) -> str:
    """Move a script and a region from the front of `words` to a code. In `text`, no dot may come before them."""
    from babel import Locale

    english = Locale("en")
    for spelling, known in ((str.title, english.scripts), (str.upper, english.territories)):
        if words and spelling(words[0]) in known and words[0] not in _LABELS and f".{words[0]}." not in f"{text}.":
            code += "-" + spelling(words.pop(0))
    return code


@functools.cache
def _codes() -> dict[str, str]:
    """Return the code for each code and name of a language, in English and in itself, from Unicode's CLDR."""
    from babel import Locale
    from babel.core import get_global

    names = {code: name for code, name in Locale("en").languages.items() if len(code) == 2 or code in _LONGER_CODES}
    codes = {name.lower(): code for code, name in names.items()}
    codes |= {Locale(code).languages[code].lower(): code for code in _NAMED_IN_THEMSELVES}
    aliases = {old: new.partition("_")[0] for old, new in get_global("language_aliases").items()}
    codes |= {old: new for old, new in aliases.items() if new in names and len(old) <= 3}
    return codes | {code: code for code in names} | _USUAL_NAMES
