"""What has changed in a store since a run or a time. docs/internals.md has the rule, "Changes since a run".

Generations cannot tell: a job keeps the one that it began with, and a copy keeps those of the other store. So each
entry has the time at which its shard was `written`. Nor can a time alone tell, since a shard appears a while after
that time, and clocks differ. So a run ends by saving which of the recent times it has seen.
"""

import datetime
import json
import logging
import re
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from framebank.errors import UsageError
from framebank.pipeline.filters.quantities import read_date
from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.store import RUNS, Store
from framebank.spelling import option

log = logging.getLogger("framebank")

RECENT_NS = 7 * 86_400 * 10**9
"""A shard appears within this long of the time that its writer's clock gave it."""
_SEEN_SUFFIX = ".seen"
_RUN_NAME = re.compile(r"(\d{8}T\d{6}Z)-[0-9a-f]{6}")
_EPOCH_MICROSECONDS = datetime.date(1970, 1, 1).toordinal() * 86_400 * 10**6


def end_run(store: Store, run: str) -> None:
    """Save what this snapshot of the store has, so that `Since` can tell what came after the run."""
    earliest = time.time_ns() - RECENT_NS
    of_shards = (shard.entries["written"] for feature in store.all_features for shard in feature.shards)
    times = np.concatenate([np.zeros(0, np.int64), *(written[run_bounds(written)[:-1]] for written in of_shards)])
    times = np.unique(times[times >= earliest])
    (store.path / RUNS / (run + _SEEN_SUFFIX)).publish(np.append(earliest, times).astype("<i8").tobytes())


class Since(NamedTuple):
    """Tells the entries that a run had not seen when it ended, or that were written from a time on."""

    earliest_ns: int
    seen: np.ndarray = np.zeros(0, np.int64)

    @classmethod
    def parse(cls, store: Store, text: str) -> "Since":
        """Read a run's name, or a date or time, which is in UTC unless it has a zone."""
        text = text.strip()
        if run := _RUN_NAME.fullmatch(text):
            return cls._of_run(store, text, datetime.datetime.fromisoformat(run[1]))
        if (date := read_date(text)) is None or date.is_ambiguous:
            raise UsageError(
                f"{option('since')} takes the `run` that {option('json')} gives, or a date or time such as 2027-03-05 "
                f"or 2027-03-05T14:30+01:00, not {text!r}"
            )
        if (earliest_ns := (int(date.in_utc().low) - _EPOCH_MICROSECONDS) * 1000) > time.time_ns():
            log.warning("%s is still to come, so nothing is new; a time without a zone is UTC", option("since", text))
        return cls(min(max(earliest_ns, -1), 2**63 - 1))

    @classmethod
    def _of_run(cls, store: Store, run: str, began: datetime.datetime) -> "Since":
        with suppress(FileNotFoundError, ValueError, IndexError):
            numbers = np.frombuffer((store.path / RUNS / (run + _SEEN_SUFFIX)).read_bytes(), "<i8")
            return cls(int(numbers[0]), numbers[1:])
        # An extraction that was killed, or is of an earlier release, has only its report.
        with suppress(FileNotFoundError, ValueError, KeyError):
            report = json.loads((store.path / RUNS / f"{run}.json").read_bytes())
            return cls(int((began.timestamp() + report["seconds"]) * 1e9))
        raise UsageError(f"{store.path}: has no run {run}; give a run of this store, or a time")

    def are_new(self, feature: Feature) -> np.ndarray:
        """Tell for each of a feature's `entries` whether it is new."""
        written = feature.entries["written"]
        bounds = run_bounds(written)  # a shard's entries mostly have one time
        times = written[bounds[:-1]]
        return ((times >= self.earliest_ns) & ~np.isin(times, self.seen)).repeat(np.diff(bounds))

    def with_new_rows(self, feature: Feature) -> np.ndarray:
        """Tell for each video of a feature whether its rows are new."""
        is_new = self.are_new(feature)[feature.catalogue.chunks]
        return np.logical_or.reduceat(is_new, feature.catalogue.bounds[:-1]) if len(feature) else is_new

    def relabelled(self, store: Store) -> np.ndarray:
        """Return the origins of the videos whose columns, or whose shots' columns, have changed."""
        metadata = Metadata(store)
        columns = metadata.feature
        entries = columns.entries[columns.first_entries[self.are_new(columns)[columns.first_entries]]]
        # The entry of a shot's columns has its video's origin as `stamp`.
        origins = np.unique(np.where(entries["stamp"], entries["stamp"], entries["claimed"]))
        return np.append(origins, metadata.aliases_of(origins)[0]) if len(origins) else origins

    def changed(self, store: Store, feature: Feature) -> np.ndarray:
        """Return the numbers of a feature's videos that have new rows or columns."""
        is_changed, relabelled = self.with_new_rows(feature), feature.numbers_of_origins(self.relabelled(store))
        is_changed[relabelled[relabelled >= 0]] = True
        return np.flatnonzero(is_changed)
