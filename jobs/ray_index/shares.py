"""Keeping every sub-index in some actor, as nodes and indexes come and go."""

import functools
import logging
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from framebank.errors import FramebankError
from framebank.index.ann.description import IndexDescription, subindex_bytes
from framebank.jobs.ray_index.holder import SubindexHolder
from framebank.jobs.ray_index.placement import WITHOUT_GPUS, Node, SubindexUnavailable, assigned
from framebank.jobs.ray_index.snapshot import Snapshot
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature
from framebank.spelling import option

log = logging.getLogger("framebank")

PATIENCE_SECONDS = 60.0
"""For this long after a loss, queries wait for a node with room. After that they fail at once."""
_SURVEY_SECONDS = 0.5
# A sub-index that kills its actor would do so for ever.
_ATTEMPTS = 4
_SHARED_VALUES = 8


@dataclass(eq=False)
class _Share:
    """The sub-indexes of one index that one actor holds."""

    folder: StorePath
    subindexes: list[str]
    size_bytes: int
    node: Node
    actor: Any
    feature: Feature | None = None
    """The snapshot that the actor is known to have."""


class Shares:
    """The actors of all indexes that a driver searches. They reserve nothing, so a busy cluster has room for them."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._actor_class = ray.remote(num_cpus=0, runtime_env=WITHOUT_GPUS)(SubindexHolder)
        self._shares: list[_Share] = []
        self._last_lost: Node | None = None
        self._wait_until = 0.0
        self.shared = functools.lru_cache(_SHARED_VALUES)(ray.put)
        """Stands in for a large argument that many queries have, so that it is sent to each node only once."""

    def ask(
        self, folder: StorePath, description: IndexDescription, feature: Feature, method: str, *arguments: Any
    ) -> list[Any]:
        """Call a `SubindexHolder` method on actors that together hold each sub-index once. Return all answers."""
        for share in self._of(folder):
            if not set(share.subindexes) <= set(description.subindexes):
                self._drop(share)
        answers: dict[_Share, Any] = {}
        suspects: set[Node] = set()
        for _ in range(_ATTEMPTS):
            self._start_missing(folder, description, suspects)
            unanswered = [share for share in self._of(folder) if share not in answers]
            calls = {share: self._call(share, feature, method, arguments) for share in unanswered}
            for share, call in calls.items():
                try:
                    answers[share], share.feature = self._ray.get(call), feature
                except self._ray.exceptions.RayTaskError as error:
                    raise _told_by(share.node, error.cause) from error
                except self._ray.exceptions.RayError as error:
                    last_loss = share.node.address + ": " + " ".join(str(error).split())[-300:]
                    suspects.add(share.node)
                    self._lose(share)
            if answers.keys() >= calls.keys():
                return list(answers.values())
        raise SubindexUnavailable(
            f"{folder}: parts were lost {_ATTEMPTS} times in one query, last on the node {last_loss}"
        )

    def release(self, folder: StorePath | None = None) -> None:
        """End the actors of one index, or of all."""
        for share in self._of(folder) if folder else list(self._shares):
            self._drop(share)

    def _of(self, folder: StorePath) -> list[_Share]:
        return [share for share in self._shares if share.folder == folder]

    def _call(self, share: _Share, feature: Feature, method: str, arguments: tuple[Any, ...]) -> Any:
        snapshot = None if share.feature is feature else Snapshot.of(feature)
        share.feature = None
        return getattr(share.actor, method).remote(snapshot, *arguments)

    def _drop(self, share: _Share) -> None:
        self._shares.remove(share)
        self._ray.kill(share.actor)

    def _lose(self, share: _Share) -> None:
        log.warning(
            "lost %d of the index's parts on the node %s; loading them again", len(share.subindexes), share.node.address
        )
        self._drop(share)
        self._last_lost, self._wait_until = share.node, time.monotonic() + PATIENCE_SECONDS

    def _start_missing(self, folder: StorePath, description: IndexDescription, suspects: set[Node]) -> None:
        """Start actors for the sub-indexes that no actor holds."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        held = {subindex for share in self._of(folder) for subindex in share.subindexes}
        missing = [subindex for subindex in description.subindexes if subindex not in held]
        if not missing:
            return
        sizes = {subindex: subindex_bytes(folder / subindex) for subindex in missing}
        for node, subindexes in self._places(folder, sizes, suspects).items():
            pinned = self._actor_class.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False))
            actor = pinned.remote(folder, replace(description, subindexes=subindexes), node.cores)
            self._shares.append(
                _Share(folder, subindexes, sum(sizes[subindex] for subindex in subindexes), node, actor)
            )

    def _places(self, folder: StorePath, sizes: dict[str, int], suspects: set[Node]) -> dict[Node, list[str]]:
        """Choose nodes for sub-indexes, waiting for room after a loss.

        Ray lists a dead node as alive for some seconds, so the `suspects` are chosen only if the others lack room.
        """
        used_bytes = Counter[Node]()
        for share in self._shares:
            used_bytes[share.node] += share.size_bytes
        while True:
            nodes = self._nodes()
            for choice in ([node for node in nodes if node not in suspects], nodes):
                if places := assigned(sizes, choice, used_bytes):
                    self._last_lost = None
                    return places
            if time.monotonic() >= self._wait_until:
                break
            time.sleep(_SURVEY_SECONDS)
        loss = f"the node {self._last_lost.address} was lost, and " if self._last_lost else ""
        free_bytes = sum(node.memory_bytes - used_bytes[node] for node in nodes)
        raise SubindexUnavailable(
            f"{folder}: {loss}the cluster has no room for {len(sizes)} of the parts. They take "
            f"{sum(sizes.values()) / 2**20:,.1f} MiB, and its nodes have {free_bytes / 2**20:,.1f} MiB left; "
            f"add a node, or search without {option('ray')}"
        )

    def _nodes(self) -> list[Node]:
        """Return the live nodes that take work. A head that was given no cores does not."""
        return [
            Node(node["NodeID"], node["NodeManagerAddress"], int(resources["memory"]), int(resources["CPU"]))
            for node in self._ray.nodes()
            if node["Alive"] and (resources := node["Resources"]).get("CPU", 0) >= 1 and resources.get("memory")
        ]


def _told_by(node: Node, error: BaseException) -> FramebankError:
    """Return an actor's error with the name of its node. A `FramebankError` keeps its class."""
    if isinstance(error, FramebankError):
        return type(error)(f"{error} (on the node {node.address})")
    return FramebankError(f"the node {node.address} cannot search: {error!r:.300}")
