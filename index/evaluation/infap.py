"""Extended inferred average precision, as NIST's sample_eval.pl computes it."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice

from framebank.pipeline.formats.trec import Judgment

log = logging.getLogger("framebank")

DEPTH = 1000


class InferredAp:
    """Measures the xinfAP of rankings for one topic, of whose pooled items only a sample was judged."""

    def __init__(self, judgments: Mapping[str, Judgment]) -> None:
        self._judgments = judgments
        pooled = Counter(stratum for stratum, _ in judgments.values())
        judged = Counter(stratum for stratum, grade in judgments.values() if grade >= 0)
        # Each stratum is sampled at a different rate. A negative grade means pooled but not judged.
        self._items_per_judgment = {stratum: pooled[stratum] / count for stratum, count in judged.items()}
        self._estimated_relevant = sum(
            self._items_per_judgment[stratum] for stratum, grade in judgments.values() if grade > 0
        )

    def __call__(self, ranking: Iterable[str]) -> float:
        """Return the xinfAP of item ids that are ranked best first."""
        # These count, per stratum, the items above the current rank.
        pooled, judged, relevant = Counter[str](), Counter[str](), Counter[str]()
        precision_sum = 0.0
        for rank, item in enumerate(islice(ranking, DEPTH), start=1):
            if item in self._judgments:
                stratum, grade = self._judgments[item]
                if grade > 0:
                    # With NIST's constants a stratum in which nothing is judged so far counts as a third relevant.
                    relevant_above = sum(
                        count * (relevant[name] + 1e-5) / (judged[name] + 3e-5) for name, count in pooled.items()
                    )
                    precision_sum += (1 + relevant_above) / rank * self._items_per_judgment[stratum]
                pooled[stratum] += 1
                judged[stratum] += grade >= 0
                relevant[stratum] += grade > 0
        return precision_sum / min(self._estimated_relevant, DEPTH) if self._estimated_relevant else 0.0
