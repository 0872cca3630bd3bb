"""Checks of the options that searches share. This module imports no library, so a wrong call is refused at once."""

from framebank.arguments import check_choice
from framebank.errors import UsageError
from framebank.spelling import option

POOLS = ("blend", "mean", "max")
MAX_TOP = 100_000
DEFAULT_WORD_WEIGHT = 1.0
MAX_WORD_WEIGHT = 1000
RERANK_DEPTH = 5000
"""How many of a first stage's hits are reranked or fused."""


def check_pool(pool: str) -> None:
    """Refuse a pooling rule that does not exist."""
    check_choice("pool", pool, POOLS)


def check_top(top: int) -> None:
    """Refuse a number of hits that is out of range."""
    if not 1 <= top <= MAX_TOP:
        raise UsageError(f"{option('top')} must be between 1 and {MAX_TOP:,}, not {top}")
