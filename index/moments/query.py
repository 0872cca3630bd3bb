"""What `locate` is asked for. A wrong call is refused here, before torch is imported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from framebank.errors import UsageError
from framebank.index.scoring.checks import MAX_TOP, check_top
from framebank.pipeline.queries.encoders import check_texts
from framebank.spelling import option

MAX_CLAUSES = 10
DEFAULT_TOP = 5


@dataclass(frozen=True)
class MomentQuery:
    """One text, or several that must follow one another with at most `within` seconds between each two."""

    texts: Sequence[str]
    top: int
    min_score: float = -math.inf
    within: float = math.inf

    @classmethod
    def of(
        cls, text: str, then: str | Sequence[str] | None, top: int | None, min_score: float | None, within: float | None
    ) -> "MomentQuery":
        """Check a user's options, and fill in those that are None."""
        texts = [text, *([then] if isinstance(then, str) else then or ())]
        check_texts(texts)
        if len(texts) > MAX_CLAUSES:
            raise UsageError(f"a sequence has at most {MAX_CLAUSES} parts, not {len(texts)}")
        if within is not None and len(texts) == 1:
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
        return cls(texts, top, -math.inf if min_score is None else min_score, math.inf if within is None else within)
