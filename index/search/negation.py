"""Warning of a negation in a query. Models match the negated words too, and so find what the query excludes."""

import logging
import re
from collections.abc import Iterable, Sequence

from framebank.index.scoring.hits import Hit

log = logging.getLogger("framebank")

_APOSTROPHES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
# Words in quotes are what a sign or a speaker says. The rest are phrases that exclude nothing.
_HARMLESS = re.compile(
    r"""
    "[^"]*" | (?<!\w)'(?:[^']|'(?=\w))*'(?!\w)
    | \b(?:
        not\ (?:only|just|merely) | or\ not | nothing\ but | none\ other\ than | no\ (?:matter|doubt)
        | no(?:\.\ ?|\ )\d+ | (?:a|an|the)\ no | no\ (?:\w+ing|entry|exit)\ (?:sign|zone)
    )\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_NEGATION = re.compile(
    r"""
    (?<![\w-])(?:
        no | not | never | without | cannot | \w+n't | (?:is|are|does|do)nt | nobody | no-one | none | nothing
        | neither | nor | except | excluding | (?:any|every)(?:thing|one|body|where)\ but | (?:other|rather)\ than
        | instead\ of
    )(?![\w-])
    """,
    re.IGNORECASE | re.VERBOSE,
)


def negation_in(text: str) -> str | None:
    """Return the words with which an English text excludes something, if it does."""
    plain = " ".join(text.translate(_APOSTROPHES).split())
    found = _NEGATION.search(_HARMLESS.sub("_", plain))
    return found[0] if found else None


def is_found_by_words(hits: Sequence[Hit]) -> bool:
    """Tell whether a text's best hit has its words, so that a negation in it is probably one that was said."""
    return bool(hits and hits[0].passages)


def warn_of_negations(texts: Iterable[str]) -> None:
    """Give one warning for all the queries that hold a negation."""
    if negated := [(text, words) for text in texts if (words := negation_in(text))]:
        text, words = negated[0]
        others = f" and {len(negated) - 1:,} more of the queries" if len(negated) > 1 else ""
        log.warning(
            "warning: a negation is not understood, as with %r in %r%s. The hits may show just what it excludes; "
            "describe what should be seen instead",
            words,
            text[:200],
            others,
        )
