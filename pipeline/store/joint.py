"""Reading several features of one model and one set of weights as one. What is stored stays apart."""

import functools
from collections.abc import Sequence

import numpy as np

from framebank.pipeline.store.catalogue import Catalogue
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import ENTRY, digest

# A kind of entry that the catalogue passes over.
_HIDDEN = 255


class JointFeature(Feature):
    """The videos of all `members`, each once. It is for reading only.

    It has the `folder` and `spec` of its first member, and so shares that one's index and other derived data.
    """

    def __init__(self, members: Sequence[Feature]) -> None:
        self._members = list(members)
        self.name = joint_name([member.name for member in members])
        self.folder, self.spec, self.dim = members[0].folder, members[0].spec, members[0].dim
        self.shards = [shard for member in members for shard in member.shards]
        self.shard_bounds = np.cumsum([0, *(len(shard.entries) for shard in self.shards)])
        self.entries = np.concatenate([member.entries.view(np.uint8) for member in members]).view(ENTRY)
        self.entries["kind"][~np.concatenate(_entries_that_count(members))] = _HIDDEN
        self.catalogue = Catalogue(self.entries)
        self._successor = None
        self._indexes = {}

    @property
    def members(self) -> list[Feature]:
        return self._members

    def reopened(self) -> Feature:
        return JointFeature([member.reopened() for member in self.members])

    def is_current(self) -> bool:
        return all(member.is_current() for member in self.members)

    @functools.cached_property
    def generations(self) -> np.ndarray:
        """One job gives a video the same generation in every feature, so all but the first member's are marked."""
        marks = np.array([0, *(digest(member.name) for member in self.members[1:])])
        member_of_video = np.cumsum([len(member.entries) for member in self.members]).searchsorted(self.heads, "right")
        return self.entries["generation"][self.heads] ^ marks[member_of_video]


def joint_name(names: Sequence[str]) -> str:
    """Return a name such as `clip-vit-b32@1fps-imported+1fps` for features whose names agree up to the `@`."""
    return "+".join([names[0], *(name.partition("@")[2] for name in names[1:])])


def member_names(name: str) -> list[str]:
    """Return the names that `joint_name` was given."""
    model, _, samplings = name.partition("@")
    return [f"{model}@{sampling}" for sampling in samplings.split("+")]


def _entries_that_count(members: Sequence[Feature]) -> list[np.ndarray]:
    """Mark in each member's entries those of the videos of which it has the best copy.

    Extracted rows go before imported ones, known times before unknown ones, and full precision before int8. After
    that the copy with the most rows is the best.
    """
    sizes, names = [len(member) for member in members], [member.name for member in members]
    ids = np.concatenate([member.id_digests() for member in members])
    least_to_most_decisive = (
        np.repeat(np.argsort(np.argsort(names)), sizes),
        -np.concatenate([member.row_counts for member in members]),
        np.repeat([member.spec.int8 for member in members], sizes),
        np.concatenate([np.isnan(member.entries["duration"][member.heads]) for member in members]),
        np.repeat([member.spec.imported for member in members], sizes),
    )
    by_id = np.argsort(ids)
    is_repeated = np.diff(ids[by_id]) == 0
    # Most videos are in one member only, and are spared the slower sort by all keys.
    copies = np.union1d(by_id[:-1][is_repeated], by_id[1:][is_repeated])
    copies = copies[np.lexsort([key[copies] for key in (*least_to_most_decisive, ids)])]
    is_best = np.ones(len(ids), bool)
    is_best[copies[1:][np.diff(ids[copies]) == 0]] = False

    marks = []
    for member, is_kept in zip(members, np.split(is_best, np.cumsum(sizes)[:-1]), strict=True):
        catalogue, counts = member.catalogue, np.zeros(len(member.entries), bool)
        counts[catalogue.parts[np.repeat(is_kept, np.diff(catalogue.bounds))]] = True
        counts[catalogue.locations[is_kept]] = True
        marks.append(counts)
    return marks
