"""CLIP's byte-pair tokenizer. It gives open_clip's tokens without importing open_clip, which takes seconds."""

import functools
import gzip
import html
import importlib.util
import itertools
from pathlib import Path

import regex

_MERGE_COUNT = 48_894
# The merges that CLIP uses lie within this many bytes of the start of their file, which is six times as long.
_MERGE_BYTES = 600_000
_WORD_END = "</w>"
START_ID, END_ID = 49_406, 49_407
_MARKERS = {"<start_of_text>": START_ID, "<end_of_text>": END_ID}
_WORDS = regex.compile("|".join([*_MARKERS, r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"]), regex.IGNORECASE)

# The vocabulary spells a byte as its Latin-1 character if that is visible, and otherwise as one from U+0100 on.
_VISIBLE_BYTES = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_SYMBOL_OF_BYTE = {byte: chr(byte) for byte in _VISIBLE_BYTES} | {
    byte: chr(256 + number) for number, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))
}


def token_ids(text: str) -> list[int]:
    """Return the ids of a text's tokens, without the start and end tokens."""
    return [token_id for word in _WORDS.findall(_cleaned(text)) for token_id in _word_ids(word)]


def _cleaned(text: str) -> str:
    """Return a text in lower case, with its encoding faults and HTML entities mended and its spaces made single."""
    if "&" in text or not (text.isascii() and text.isprintable()):
        import ftfy  # slow to import, and it leaves plain ASCII as it is

        text = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(text.split()).lower()


@functools.lru_cache(maxsize=50_000)
def _word_ids(word: str) -> tuple[int, ...]:
    """Split a word into bytes, and join neighbours for as long as a merge applies, the earliest merge first.

    `tokenizers.models.BPE` does the same, but takes 2.5 times as long as `vocabulary` to set up its 48,894 merges.
    That would add about 80 ms, or 4%, to a first search.
    """
    if word in _MARKERS:
        return (_MARKERS[word],)
    merge_ranks, ids = vocabulary()
    tokens = [_SYMBOL_OF_BYTE[byte] for byte in word.encode()]
    tokens[-1] += _WORD_END
    while merges := [pair for pair in map(" ".join, itertools.pairwise(tokens)) if pair in merge_ranks]:
        left, right = min(merges, key=merge_ranks.__getitem__).split(" ")
        joined: list[str] = []
        for token in tokens:
            if token == right and joined and joined[-1] == left:
                joined[-1] += token
            else:
                joined.append(token)
        tokens = joined
    return tuple(ids[token] for token in tokens)


@functools.cache
def vocabulary() -> tuple[dict[str, int], dict[str, int]]:
    """Return the rank of each merge, written as `left right`, and the id of each token, from open_clip's file."""
    package = importlib.util.find_spec("open_clip")
    assert package and package.origin
    with gzip.open(Path(package.origin).with_name("bpe_simple_vocab_16e6.txt.gz")) as file:
        # The first line is a heading.
        merges = file.read(_MERGE_BYTES).decode(errors="ignore").split("\n")[1 : 1 + _MERGE_COUNT]
    symbols = list(_SYMBOL_OF_BYTE.values())
    tokens = [*symbols, *(symbol + _WORD_END for symbol in symbols), *(merge.replace(" ", "") for merge in merges)]
    assert len(tokens) == START_ID
    return dict(zip(merges, itertools.count())), dict(zip([*tokens, *_MARKERS], itertools.count()))
