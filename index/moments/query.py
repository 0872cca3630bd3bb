"""What `locate` is asked for. A wrong call is refused here, before torch is imported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from framebank.errors import UsageError
from framebank.index.scoring.checks import DEFAULT_WORD_WEIGHT, MAX_TOP, check_top
from framebank.index.search.asked_words import AskedWords, checked_word_weight
from framebank.pipeline.queries.encoders import check_texts
from framebank.spelling import option

MAX_CLAUSES = 10
DEFAULT_TOP = 5


@dataclass(frozen=True)
class MomentQuery:
    """One text, or several that must follow one another with at most `within` seconds between each two.

    Words that are `asked` are at the same moment as the first text or, unless that `has_first_text`, in its place.
    """

    texts: Sequence[str]
    top: int
    min_score: float = -math.inf
    within: float = math.inf
    asked: AskedWords = field(default_factory=AskedWords)
    has_first_text: bool = True
    word_weight: float = DEFAULT_WORD_WEIGHT
    """That of a single text's own words, where none are asked."""

    @classmethod
    def of(
        cls,
        text: str | None,
        then: str | Sequence[str] | None,
        top: int | None,
        min_score: float | None,
        within: float | None,
        *,
        said: str | None = None,
        written: str | None = None,
        words: float | None = None,
    ) -> "MomentQuery":
        """Check a user's options, and fill in those that are None."""
        asked, following = AskedWords.of(said, written), [then] if isinstance(then, str) else list(then or ())
        if text is None and not asked:
            raise UsageError(f"give a text, {option('said')} or {option('written')}")
        texts = following if text is None else [text, *following]
        check_texts(texts)
        if len(following) >= MAX_CLAUSES:
            raise UsageError(f"a sequence has at most {MAX_CLAUSES} parts, not {len(following) + 1}")
        if within is not None and not following:
            raise UsageError(
                f"{option('within')} is the time between the parts of a sequence, and needs {option('then')}"
            )
        if within is not None and not within >= 0:
            raise UsageError(f"{option('within')} takes a number of seconds from 0 up, not {within}")
        if min_score is not None and not min_score <= 1:
            raise UsageError(
                f"{option('min_score')} must be a number up to 1, which is the highest score, not {min_score}"
            )
        if top is None:
            top = DEFAULT_TOP if min_score is None else MAX_TOP
        check_top(top)
        limits = -math.inf if min_score is None else min_score, math.inf if within is None else within
        return cls(texts, top, *limits, asked, text is not None, checked_word_weight(words))
