"""What a prefix makes of ids, and of the numbers that depend on them. Each mapping is the same on every run."""

import itertools
from dataclasses import dataclass

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.decisions.corrections import paired
from framebank.pipeline.store.decisions.removed_shots import shots_of
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Rows, Shot, digest, shots_digest
from framebank.pipeline.store.id_lists import first_id_problem, id_problem
from framebank.pipeline.store.video_ids import digests_of
from framebank.spelling import option

_SHOT = "shot"


@dataclass(frozen=True)
class Prefix:
    """It is false, and changes nothing, if its text is empty."""

    text: str = ""

    @classmethod
    def parse(cls, text: str | None) -> "Prefix":
        if text is not None and not text.strip():
            raise UsageError(f"{option('prefix')} is empty; leave it out to keep the ids")
        if text and (problem := id_problem(f"{text}ID")):
            raise UsageError(f"{option('prefix')} cannot begin an id: {problem}")
        if text and text != text.lstrip():
            raise UsageError(f"{option('prefix')} begins with a space, which a list of ids would lose")
        return cls(text or "")

    def __bool__(self) -> bool:
        return bool(self.text)

    def numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Map origins, or other digests."""
        return paired(numbers, np.array([digest(self.text)])) if self else numbers

    def ids(self, ids: list[str]) -> list[str]:
        return self._checked(list(map(self.text.__add__, ids))) if self else ids

    def shot_ids(self, shots: list[str]) -> list[str]:
        """Map shots' ids. `shotVIDEO_1` stays the name that the video's first shot would get."""
        if not self:
            return shots
        named = _SHOT + self.text
        return self._checked([named + s[len(_SHOT) :] if s.startswith(_SHOT) else self.text + s for s in shots])

    def shots_digests(self, feature: Feature, positions: np.ndarray) -> np.ndarray:
        """Return the `shots_digest` of these entries, for the shots' new ids.

        A table's shot can last longer than its rows. Its digest cannot be made again then, and is only scrambled.
        """
        old = feature.entries["shots_digest"][positions]
        new = np.where(old, self.numbers(old), 0)
        numbers = feature.numbers_of_origins(feature.entries["origin"][positions])
        remade = {}
        for group in filter(len, feature.in_disk_order(np.unique(numbers[(numbers >= 0) & (old != 0)]))):
            for _, rows in feature.read_as_opened(group):
                remade[_shots_digest(feature, rows, Prefix())] = _shots_digest(feature, rows, self)
        return np.array(list(map(remade.get, old.tolist(), new.tolist())), np.int64)

    def id_digests(self, feature: Feature, positions: np.ndarray) -> np.ndarray:
        """Return the digests of these entries' new ids. Without a prefix no text is read."""
        if not self:
            return feature.entries["id_digest"][positions]
        return digests_of(self.ids(texts_at(feature, "ids", positions)))

    def _checked(self, ids: list[str]) -> list[str]:
        if ids and (problem := first_id_problem(ids)):
            raise FramebankError(f"with {option('prefix')} {self.text}, {problem}")
        return ids


def texts_at(feature: Feature, dataset: str, positions: np.ndarray) -> list[str]:
    """Return `Feature.texts_at`, and leave no texts in memory."""
    found, shards = np.empty(len(positions), object), feature.shard_bounds.searchsorted(positions, "right") - 1
    order = np.argsort(shards, kind="stable")
    for first, stop in itertools.pairwise(run_bounds(shards[order]).tolist()):
        number, places = shards[order[first]], order[first:stop]
        found[places] = feature.shards[number].texts(dataset)[positions[places] - feature.shard_bounds[number]]
        feature.shards[number].forget_texts()
    return found.tolist()


def _shots_digest(feature: Feature, rows: Rows, prefix: Prefix) -> int:
    """Return the digest that an import or an extraction gives to one video's shots."""
    if rows.shots is None:
        return 0
    if feature.spec.imported:
        return digest("\0".join(prefix.shot_ids(rows.shots.tolist())))
    starts, ends, names = zip(*shots_of(rows), strict=True)
    return shots_digest(list(map(Shot, starts, ends, prefix.shot_ids(list(names)))))
