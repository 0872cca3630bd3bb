"""Finding words in a store's transcripts."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from framebank.index.scoring.hits import Passage
from framebank.pipeline.store.store import Store


class WordMatch(NamedTuple):
    """A place in a video that has a query's words."""

    video: str
    score: float
    """Above 0 and at most 1, and comparable between queries and kinds. All words, in a row and as typed, give most."""
    share: float
    """The share of the query that is there, with each word weighted by its rarity."""
    rarity: float
    """The sum of the matched words' inverse document frequencies, which says how unlikely the match is by chance."""
    start: float
    end: float
    """When the matched words are said or shown, which in speech is often less than the passage's span."""
    passage: Passage


class WordSearcher:
    """Searches the words of a store's present snapshot. It brings its derived index up to date by itself."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def find(
        self,
        words: str,
        kinds: Sequence[str],
        top: int,
        videos: Collection[str] | None = None,
        *,
        one_per_video: bool = False,
        is_description: bool = False,
    ) -> list[WordMatch]:
        """Return the `top` best places in records of these `kinds`, in `videos` or all, best first and each once.

        With `one_per_video` they are the best places of the `top` best videos. A text that `is_description` is a plain
        search's: any of its words may match, and nothing in it is refused.
        """
        raise NotImplementedError
