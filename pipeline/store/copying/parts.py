"""The entries that a copy takes from one folder."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from framebank.pipeline.store.feature import Feature


class Effect(IntEnum):
    """What an entry means for the target's video, as the job reports it."""

    NONE = 0
    ADDED = 1
    EXTENDED = 2
    """It was stored, and gets rows in one more feature."""
    REPLACED = 3
    RELABELLED = 4
    MOVED = 5
    REMOVED = 6


@dataclass
class Part:
    """Some entries of a folder of the source, and how they differ in the target. Arrays have a value for each."""

    feature: Feature
    positions: np.ndarray
    """In the feature's `entries`, ascending."""
    effects: np.ndarray
    fields: dict[str, np.ndarray]
    """New values of fields. Those that follow from a prefixed id are set when the ids are read."""
    texts: dict[str, np.ndarray] = field(default_factory=dict)
    """New texts, by dataset. None leaves an entry's text as it is."""
    is_shot: np.ndarray | None = None
    """Whether the entry's id is a shot's."""

    def take(self, which: np.ndarray | slice) -> "Part":
        fields, texts = ({name: values[which] for name, values in new.items()} for new in (self.fields, self.texts))
        is_shot = None if self.is_shot is None else self.is_shot[which]
        return Part(self.feature, self.positions[which], self.effects[which], fields, texts, is_shot)

    def values(self, name: str) -> np.ndarray:
        """Return a field's new values, which the caller may change."""
        if name not in self.fields:
            self.fields[name] = self.feature.entries[name][self.positions]
        return self.fields[name]

    def new_texts(self, dataset: str) -> np.ndarray:
        """Return a dataset's new texts, which the caller may change."""
        if dataset not in self.texts:
            self.texts[dataset] = np.full(len(self.positions), None, object)
        return self.texts[dataset]


def deciding_entries(feature: Feature) -> np.ndarray:
    """Return the position of each key's newest entry in the folder of columns or removals, be that shown or hidden."""
    return np.sort(np.append(feature.catalogue.locations, feature.catalogue.removals))
