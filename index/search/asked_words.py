"""What a search asks of words. This module imports no library, so a wrong call is refused at once."""

from typing import NamedTuple

from framebank.errors import UsageError
from framebank.index.scoring.checks import DEFAULT_WORD_WEIGHT, MAX_WORD_WEIGHT
from framebank.spelling import option


class AskedWords(NamedTuple):
    """The words that must be said and written at a hit. It is false if there are none."""

    said: str | None = None
    written: str | None = None

    def __bool__(self) -> bool:
        return self.said is not None or self.written is not None

    def __str__(self) -> str:
        return ", ".join(f"{name} {words}" for name, words in self._asdict().items() if words is not None)

    @classmethod
    def of(cls, said: str | None, written: str | None) -> "AskedWords":
        """Check a user's options."""
        for name, words in (("said", said), ("written", written)):
            if words is not None and not (isinstance(words, str) and words.strip()):
                raise UsageError(f"{option(name)} takes some words, not {words!r:.200}")
        return cls(said, written)

    @property
    def option(self) -> str:
        """The first option that is given, for a message."""
        return option("said" if self.said is not None else "written")


def checked_word_weight(weight: float | None) -> float:
    """Return the weight of words in a plain search, and refuse one that is out of range."""
    if weight is not None and not 0 <= weight <= MAX_WORD_WEIGHT:
        raise UsageError(f"{option('words')} takes a weight from 0 to {MAX_WORD_WEIGHT:,}, not {weight}")
    return DEFAULT_WORD_WEIGHT if weight is None else float(weight)
