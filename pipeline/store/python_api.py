"""A store's rows from Python. Nothing is read until it is asked for, and no file stays open."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from framebank.arguments import Ids, Names, Where, check_choice, checked, listed
from framebank.errors import FramebankError
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Rows
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.spec import Sampling
from framebank.pipeline.store.store import Store
from framebank.spelling import option

if TYPE_CHECKING:
    from framebank.pipeline.store.dataset import FeatureDataset


class Features(Mapping[str, Rows]):
    """One feature, as it was when it was opened: from a video's id, or a shot's, to its rows."""

    def __init__(self, store: Store, feature: Feature) -> None:
        self.name, self.dim, self.spec = feature.name, feature.dim, feature.spec
        self._store, self._feature = store, feature

    def __len__(self) -> int:
        return len(self._feature)

    def __iter__(self) -> Iterator[str]:
        return iter(self._feature.ids)

    def __repr__(self) -> str:
        content = "records" if self.spec.has_records else f"{self.dim} values"
        return f"<feature {self.name}: {len(self):,} videos, {self._feature.row_count:,} rows of {content}>"

    def _ipython_key_completions_(self) -> list[str]:
        return self._feature.ids

    def __getitem__(self, name: str) -> Rows:
        if not isinstance(name, str):
            raise KeyError(name)
        if name in self._feature or not self.spec.shots:
            return self._feature[name]
        try:
            return list(self._feature.blocks([name]))[0].rows  # noqa: RUF015
        except FramebankError as error:
            # A subclass reports damage, which must not pass for an absent shot.
            if type(error) is not FramebankError:
                raise
            raise KeyError(name) from None

    @checked
    def between(self, video: str, start: float, end: float) -> Rows:
        """Return the rows whose spans overlap the one from `start` to `end`, in seconds."""
        rows = self._timed(video)
        return rows.take((rows.end > start) & (rows.start < end))

    @checked
    def at(self, video: str, time: float) -> np.ndarray:
        """Return the row whose span holds this time in seconds; of several, the one whose middle is nearest."""
        self.spec.require_vectors()
        rows = self._timed(video)
        # A span excludes its end, unless the video ends there too.
        ends_with_video = (time == rows.end[-1]) & (time == rows.end)
        rows = rows.take((rows.start <= time) & ((time < rows.end) | ends_with_video))
        if not len(rows.start):
            raise KeyError(f"{video} has no row at {time} s")
        return rows.features[np.abs((rows.start + rows.end) / 2 - time).argmin()]

    @checked
    def matrix(
        self, pool: str | None = None, *, ids: Ids | None = None, where: Where = None
    ) -> tuple[list[str], np.ndarray]:
        """Return all rows as one float32 matrix, sorted by id and then by time, and the id of each row.

        With `pool` there is one row per video or shot: the `mean` or `max` of its rows as they are stored.
        """
        self._check_pool(pool)
        blocks = self._feature.blocks(selected_ids(self._store, ids, where, [self._feature], may_be_empty=True))
        units = [unit for block in blocks for unit in (block.pooled(pool) if pool else block)]
        units.sort(key=lambda unit: unit[:2])
        matrices = [np.zeros((0, self.dim)), *(rows.features for _, _, rows in units)]
        id_of_row = [name for name, _, rows in units for _ in range(len(rows.start))]
        return id_of_row, np.concatenate(matrices, dtype=np.float32)

    @checked
    def dataset(
        self,
        ids: Ids | None = None,
        pool: str | None = None,
        where: Where = None,
        *,
        columns: Names = None,
        frames: int | None = None,
    ) -> "FeatureDataset":
        """Return a torch Dataset of videos or shots, which a default DataLoader batches, with any number of workers.

        Each item gets the named `columns`, as numbers where the store's column holds numbers. With `frames`, it has
        that many rows, evenly spread. With neither `frames` nor `pool`, a batch is padded, and has a `length` each.
        """
        self._check_pool(pool)
        Sampling.from_options(None, frames, False)
        from framebank.pipeline.store.dataset import FeatureDataset

        selected = selected_ids(self._store, ids, where, [self._feature])
        return FeatureDataset(self._store, self._feature, selected, pool, frames, list(dict.fromkeys(listed(columns))))

    def _timed(self, video: str) -> Rows:
        """Return a video's rows, and raise if their times are unknown."""
        rows = self[video]
        if not rows.has_times:
            raise FramebankError(f"{self.name}: the times of {video} are unknown; import it with {option('fps')}")
        return rows

    def _check_pool(self, pool: str | None) -> None:
        self.spec.require_vectors()
        check_choice("pool", pool, ("mean", "max"))
