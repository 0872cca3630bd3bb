"""Stores of known words, written directly."""

from dataclasses import replace

import numpy as np

from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Record, digest
from framebank.pipeline.store.format.records import RecordRows, encoded_records
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store


def write_words(store, kind, videos, model="test"):
    """`videos` has each id's records, such as `(start, end, text)`. A video that is stored keeps its identity and file.

    Writing a video again replaces its words. Another `model` makes a second folder of the kind.
    """
    opened = Store(store, create=True)
    spec = FeatureSpec(model, "", Sampling("segments"), step=kind, row_type="records")
    stored = list(opened.video_features())
    feature, generation, entries = opened.claim(Label(spec)), opened.new_generation(), []
    for name, given in videos.items():
        records = [Record(*record) for record in given]
        entry = Entry(Kind.ROWS, generation, Identity(name, digest(name), 1), name)
        if holder := next((other for other in stored if name in other), None):
            known = holder.location(holder.number_of(name))
            entry = replace(entry, identity=known.identity, source=known.source, clip=known.clip, state=known.state)
            entry = replace(entry, duration=known.duration)
        end = max([1.0, entry.duration, *(record.end for record in records)])
        rows = RecordRows.of([encoded_records(records, 0, end)], np.zeros(1), np.array([end], float), None)
        entries.append(replace(entry, duration=entry.duration or end, rows=rows, total_rows=1))
    write_shard(feature.folder, spec, entries, "test")
