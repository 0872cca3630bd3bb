"""MGQP's prompt primitives: a sentence's protagonist, actions and objects, by a chunk parser.

The tags come from the lexicon that TextBlob bundles, which needs no download. It knows no context and calls `cuts`
and `place` nouns, so the tags are repaired by their neighbours before they are chunked.
"""

import functools
import re
from typing import NamedTuple

# The parser's version. A head records it, since another parser would give other prompts than the head was trained on.
CHUNKER = "framebank-1"

_PEOPLE = "person people man men woman women boy girl child children kid baby lady guy chef cook player"
_PERSON_WORDS = {word + ending for word in _PEOPLE.split() for ending in ("", "s")}
_STANDS_FOR = {"he": "the man", "she": "the woman", "they": "the people", "we": "the people"}
_STANDS_FOR |= dict.fromkeys(("i", "you", "someone", "somebody"), "the person")
_BE = {"is", "are", "was", "were", "be", "being", "been"}
_PARTICLES = {"up", "down", "out", "off", "away"}
_LEAD_IN = {"start", "starts", "started", "begin", "begins", "began", "continues", "keeps", "stops", "finishes"}
# Each word's kind is one letter, so that chunks are regular expressions: determiner, adjective, noun, verb, adverb (r),
# pronoun (o), preposition (i), particle, `to`, conjunction, and other (x). ^ and $ are the sentence's ends.
_LETTERS = {"DT": "d", "PRP$": "d", "JJ": "a", "CD": "a", "NN": "n", "VB": "v", "RB": "r", "PRP": "o", "IN": "i"}
_NOUN_CHUNK, _VERB_CHUNK = re.compile("d*a*n+"), re.compile("v+(?:tv+)?p?")


class Primitives(NamedTuple):
    """Who acts in a sentence, what they do, and with what."""

    protagonist: str
    actions: list[str]
    objects: list[str]

    def prompts(self) -> tuple[str, ...]:
        """Return MGQP's three prompts: for the protagonist, the actions and the objects."""
        slots = {
            "protagonist in this clip is": [self.protagonist],
            "actions in this clip are": self.actions,
            "objects in this clip are": self.objects,
        }
        return tuple(f"The {start} {', '.join(chunks)}".strip() + "." for start, chunks in slots.items())


@functools.lru_cache(maxsize=1 << 17)
def parse(sentence: str) -> Primitives:
    """Find a sentence's primitives. The protagonist is the first person named, or else whom a pronoun stands for."""
    words = re.findall(r"\w+(?:['-]\w+)*|,", sentence.lower())
    words[:1] = _STANDS_FOR.get(words[0], words[0]).split() if words else []
    letters = _word_kinds(words)
    nouns = [words[match.start() : match.end()] for match in _NOUN_CHUNK.finditer(letters)]
    people = [chunk for chunk in nouns if chunk[-1] in _PERSON_WORDS]
    people += [_STANDS_FOR[word].split() for word in words if word in _STANDS_FOR]
    protagonist = people[0] if people else []
    actions = [" ".join(words[match.start() : match.end()]) for match in _VERB_CHUNK.finditer(letters)]
    return Primitives(" ".join(protagonist), actions, [" ".join(chunk) for chunk in nouns if chunk != protagonist])


def _letter(word: str, tag: str) -> str:
    """Return the letter for a word's kind, from its Penn Treebank tag."""
    if word in _PERSON_WORDS:
        return "n"
    if word in _PARTICLES or word in ("to", "and", ","):
        return {"to": "t", "and": "c", ",": "c"}.get(word, "p")
    return "a" if word[0].isdigit() else _LETTERS.get(tag, _LETTERS.get(tag[:2], "x"))


def _word_kinds(words: list[str]) -> str:
    """Return one letter for each word's kind, after correcting the lexicon's tags by their neighbours."""
    from textblob.en import tag

    tags = [word_tag for _, word_tag in tag(" ".join(words), tokenize=False)] if words else []
    letters = [_letter(word, word_tag) for word, word_tag in zip(words, tags, strict=True)]
    for index, word in enumerate(words):
        earlier = [place for place in range(index) if letters[place] != "r" or words[place] == "then"]
        before, kind_before = (words[earlier[-1]], letters[earlier[-1]]) if earlier else ("", "^")
        after, kind_after = (words[index + 1], letters[index + 1]) if index + 1 < len(words) else ("", "$")
        in_a_noun_chunk = kind_before == "d" or (kind_before == "a" and not word.endswith("ing"))
        if letters[index] == "v" and word not in _BE and (in_a_noun_chunk or _names_a_thing(tags[index], kind_before)):
            letters[index] = "a" if kind_after in "na" else "n"
        elif letters[index] == "v" and word.endswith("ing") and f"{word} {after}".rstrip("s") in _COMPOUNDS:
            letters[index] = "a"
        elif letters[index] in "na" and word not in _PERSON_WORDS - {"cook", "cooks"} and _can_be_a_verb(word):
            is_after_subject = before in _PERSON_WORDS or before in _STANDS_FOR or before == "then"
            if (
                (kind_before == "^" and after not in _PERSON_WORDS and kind_after != "v")
                or is_after_subject
                or (kind_before in "ct" and kind_after in "do")
                or (before == "and" and word.endswith("s") and kind_after != "$" and "v" in letters[:index])
                or (word.endswith("ing") and (before in _BE | _LEAD_IN or kind_before in "nc") and kind_after != "n")
            ):
                letters[index] = "v"
        # An adjective with no noun after it is the noun: `the light`, `the top of`.
        if letters[index] == "a" and kind_before == "d" and kind_after not in "navc" and not word[0].isdigit():
            letters[index] = "n"
    return "".join(letters)


_COMPOUNDS = {"cutting board", "chopping board", "frying pan", "living room", "dining room", "washing machine"}


def _names_a_thing(tag: str, kind_before: str) -> bool:
    """Tell whether a word tagged as a verb is a noun, as after a preposition (`in sink`) unless it ends in -ing."""
    return kind_before == "i" and tag != "VBG"


def _can_be_a_verb(word: str) -> bool:
    """Tell whether a word may be a verb, by whether the lexicon has an -ing form of it."""
    from textblob.en import lexicon

    if word.endswith("ing"):
        return len(word) > 5
    stems = {word, word.removesuffix("s"), word.removesuffix("es"), word.removesuffix("ed"), re.sub("ies$", "y", word)}
    forms = (form for stem in stems if stem for form in (stem, stem.removesuffix("e"), stem + stem[-1]))
    return any(f"{form}ing" in lexicon for form in forms)
