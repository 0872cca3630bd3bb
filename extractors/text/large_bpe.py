"""Tokenizing with a vocabulary as large as Gemma's, whose tokenizer takes as long to load as torch does.

Byte-pair encoding only ever joins neighbours, so no token or merge matters to a text unless it occurs in the text.
A small tokenizer of just those gives the same ids. Tokens and merges are looked up in a table in the user's cache.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import load, save
from tokenizers import Tokenizer

from framebank.extractors.weights.digests import sha256_of
from framebank.system.cache import Cache

Table = dict[str, np.ndarray]

_WORD_START = "▁"
_NORMALIZER = {"type": "Replace", "pattern": {"String": " "}, "content": _WORD_START}
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class LargeBpe:
    """The tokenizer in a `tokenizer.json`. One that is not built as Gemma's is loaded whole."""

    def __init__(self, path: Path) -> None:
        self._table = _cached_table(path)
        self._whole = None if self._table else Tokenizer.from_file(str(path))
        self._settings = json.loads(self._table["settings"].tobytes()) if self._table else {}

    def tokenizer_for(self, text: str) -> Tokenizer:
        """Return a tokenizer that splits this text as the whole one does, and has all its added tokens."""
        if self._whole is not None:
            return self._whole
        table, model, text = self._table, self._settings["model"], text.replace(" ", _WORD_START)
        lengths = table["lengths"].tolist()
        substrings = list(
            {text[start : start + length] for length in lengths for start in range(len(text) - length + 1)}
        )
        hashes = _hashes(substrings)
        places = np.searchsorted(table["hashes"], hashes).clip(max=len(table["hashes"]) - 1)
        found = np.flatnonzero(table["hashes"][places] == hashes)
        tokens = {int(table["ids"][places[number]]): substrings[number] for number in found}
        merges = []
        for token_id, token in tokens.items():
            ways = table["merges"][table["merge_bounds"][token_id] : table["merge_bounds"][token_id + 1]]
            merges += [(rank, token[:cut], token[cut:]) for rank, cut in ways.tolist()]
        vocabulary = model["vocab"] | {token: token_id for token_id, token in tokens.items()}
        small = self._settings | {
            "model": model | {"vocab": vocabulary, "merges": [merge[1:] for merge in sorted(merges)]}
        }
        return Tokenizer.from_str(json.dumps(small))


def _hashes(tokens: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(token.encode()) for token in tokens), np.uint64)


def _cached_table(path: Path) -> Table:
    """Return a tokenizer's table from the user's cache, or make it if it is absent or damaged."""
    cached = Cache("tokenizers").file(sha256_of(path))
    if content := cached.read():
        return load(content)
    table = _table_of(json.loads(path.read_bytes()))
    cached.write(save(table))
    return table


def _table_of(settings: dict) -> Table:
    """Return a tokenizer's tokens by hash and its merges by result.

    The table is empty if the tokenizer is not built as Gemma's, whose tokens are plain substrings of texts.
    """
    model = settings["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    only_splits = not settings["pre_tokenizer"] or settings["pre_tokenizer"]["type"] == "Split"
    if model.get("type") != "BPE" or has_affixes or settings["normalizer"] != _NORMALIZER or not only_splits:
        return {}
    vocabulary = model["vocab"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    # These stand for characters that have no token, and so are not in the text.
    stand_ins = {token for token in vocabulary if _BYTE_TOKEN.fullmatch(token) or token == model["unk_token"]}
    added = {token["content"] for token in settings["added_tokens"]}
    if not added <= vocabulary.keys() or not all(map(stand_ins.isdisjoint, merges)):
        return {}
    constant = model | {"vocab": {token: vocabulary[token] for token in stand_ins | added}, "merges": []}
    hashes = _hashes(vocabulary)
    order = hashes.argsort()
    merged_ids = np.array([vocabulary[left + right] for left, right in merges], np.int32)
    ranks = merged_ids.argsort()
    cuts = np.array([len(left) for left, _ in merges], np.int32)
    return {
        "settings": np.frombuffer(json.dumps(settings | {"model": constant}).encode(), np.uint8),
        "lengths": np.array(sorted({*map(len, vocabulary)})),
        "hashes": hashes[order],
        "ids": np.fromiter(vocabulary.values(), np.int32)[order],
        # For each token, the rank of each merge that makes it, and the length of that merge's left token.
        "merges": np.stack([ranks, cuts[ranks]], axis=1).astype(np.int32),
        "merge_bounds": np.searchsorted(merged_ids[ranks], np.arange(max(vocabulary.values()) + 2)).astype(np.int32),
    }
