"""A feature as a torch Dataset, whose items a default DataLoader can batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from framebank.pipeline.store.dataset_columns import column_values
from framebank.pipeline.store.decisions.metadata import headings_beside
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.store import Store

Item = dict[str, Any]
"""A video or shot: `id`, `video`, float32 `features`, their `start` and `end` in seconds, and any columns."""

_PADDING = {"features": 0.0, "start": np.nan, "end": np.nan}
_KEYS = ("id", "video", *_PADDING, "length")


class UnpooledItem(Item):
    """An item with any number of rows. The default collate function pads a batch of them, and adds their `length`."""


def _padded_batch(items: Sequence[UnpooledItem], *, collate_fn_map: Any) -> Item:
    batch = {
        key: pad_sequence([item[key] for item in items], batch_first=True, padding_value=_PADDING[key])
        if key in _PADDING and _differ_in_length([item[key] for item in items])
        else collate([item[key] for item in items], collate_fn_map=collate_fn_map)
        for key in items[0]
    }
    if "features" in batch:
        batch.setdefault("length", torch.tensor([len(item["features"]) for item in items]))
    return batch


def _differ_in_length(values: Sequence[Any]) -> bool:
    """A user's transform may have made anything of an item's values."""
    return all(map(torch.is_tensor, values)) and len({value.shape[:1] for value in values}) > 1


# This is how `default_collate` is documented to be extended. Padding in `__getitems__` would instead hand padded rows
# to users' own collate functions. A spawned worker comes by here as it unpickles the dataset.
default_collate_fn_map[UnpooledItem] = _padded_batch


class FeatureDataset(torch.utils.data.Dataset[Item]):
    """Videos or shots, sorted by id."""

    def __init__(
        self,
        store: Store,
        feature: Feature,
        ids: set[str] | None,
        pool: str | None,
        frames: int | None,
        columns: Sequence[str],
    ) -> None:
        self._feature, self._pool, self._frames = feature, pool, frames
        if feature.spec.shots:
            pairs = sorted(pair for block in feature.blocks(ids) for pair in zip(block.ids, block.videos, strict=True))
        else:
            feature.require(ids or ())
            pairs = [(name, name) for name in (feature.ids if ids is None else sorted(ids))]
        values = column_values(store, columns, pairs, feature.spec.shots)
        self._columns = dict(zip(headings_beside(_KEYS, columns), values, strict=True))
        # A forked worker cannot reach a bucket, so it must find the shards in the cache.
        feature.folder.each(lambda shard: shard.fetch(), feature.shards)
        # A list of strings would be copied into each forked worker as it counts references.
        self._names = np.array(pairs, np.dtypes.StringDType())

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, number: int) -> Item:
        unit, video = self._names[number]
        rows = self._feature[video]
        if rows.shots is not None:
            rows = rows.take(rows.shots == unit)
        if self._frames:
            rows = rows.take((2 * np.arange(self._frames) + 1) * len(rows.start) // (2 * self._frames))
        features = torch.from_numpy(rows.features).float()
        start, end = torch.from_numpy(rows.start), torch.from_numpy(rows.end)
        if self._pool:
            features = features.mean(0) if self._pool == "mean" else features.amax(0)
            start, end = start[0], end[-1]
        item = {"id": unit, "video": video, "features": features, "start": start, "end": end}
        item |= {key: values.item(int(number)) for key, values in self._columns.items()}
        return item if self._pool or self._frames else UnpooledItem(item)
