"""What searching asks of other machines. jobs/ray_index provides it with Ray."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from framebank.index.scoring.exact import Scanners, SelectedUnits
from framebank.index.scoring.named import table_of_scores
from framebank.index.scoring.rule import Rule
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature

if TYPE_CHECKING:
    from framebank.index.ann.description import IndexDescription
    from framebank.index.ann.searcher import BaseSearcher

Item = TypeVar("Item")
Result = TypeVar("Result")

LEAST_IDS_PER_CALL = 500
"""Scoring fewer videos than these takes less time than starting another process."""


class Cluster(Protocol):
    """Machines that see the store."""

    @property
    def cores(self) -> int:
        """How many calls of `map` can run at once."""

    def open_searcher(self, folder: StorePath, description: "IndexDescription", feature: Feature) -> "BaseSearcher":
        """Load an index's sub-indexes on the machines, and return a searcher that asks all of them."""

    def map(self, function: Callable[[Item, Feature], Result], feature: Feature, items: Sequence[Item]) -> list[Result]:
        """Call a function on the machines with each item and the feature. A call that is lost is made again."""


def score_table_on(cluster: Cluster, feature: Feature, queries: np.ndarray, ids: list[str], rule: Rule) -> np.ndarray:
    """Return the exact scores as queries x ids. Each core of the cluster reads the rows of some of the ids."""
    size = max(LEAST_IDS_PER_CALL, math.ceil(len(ids) / cluster.cores))
    groups = [ids[first : first + size] for first in range(0, len(ids), size)]
    return np.hstack(cluster.map(functools.partial(_columns, queries, rule), feature, groups))


def _columns(queries: np.ndarray, rule: Rule, ids: list[str], feature: Feature) -> np.ndarray:
    scanner = Scanners().of(feature, queries.shape[1], rule.bank, SelectedUnits.of(feature, ids).videos(feature))
    return table_of_scores(scanner, queries, rule, ids)
