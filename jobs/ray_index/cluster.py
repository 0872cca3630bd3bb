"""Ray as the `Cluster` that searching and indexing run on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from framebank.errors import FramebankError
from framebank.index.ann.description import IndexDescription, Unusable
from framebank.index.search.cluster import Item, Result
from framebank.jobs.ray_index.placement import WITHOUT_GPUS
from framebank.jobs.ray_index.snapshot import Snapshot
from framebank.jobs.runners.private_ray import connected
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature
from framebank.system.resources import usable_cores

if TYPE_CHECKING:
    from framebank.index.ann.searcher import BaseSearcher
    from framebank.jobs.ray_index.shares import Shares


class RayCluster:
    """Holds indexes in actors, and runs functions as tasks. One thread at a time may use it."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._shares: Shares | None = None

    @property
    def cores(self) -> int:
        return max(1, int(self._ray.cluster_resources().get("CPU", 0)))

    def open_searcher(self, folder: StorePath, description: IndexDescription, feature: Feature) -> "BaseSearcher":
        # These import FAISS, which a store without an index does not need.
        from framebank.jobs.ray_index.searcher import RaySearcher
        from framebank.jobs.ray_index.shares import Shares

        self._shares = self._shares or Shares(self._ray)
        try:
            return RaySearcher.loaded(self._shares, folder, description, feature)
        except Unusable:
            self._shares.release(folder)
            raise

    def map(self, function: Callable[[Item, Feature], Result], feature: Feature, items: Sequence[Item]) -> list[Result]:
        task = self._ray.remote(num_cpus=1, runtime_env=WITHOUT_GPUS)(_called)
        snapshot = self._ray.put(Snapshot.of(feature))
        try:
            return list(self._ray.get([task.remote(function, item, snapshot) for item in items]))
        except self._ray.exceptions.RayError as error:
            raise FramebankError(f"a task failed on Ray: {getattr(error, 'cause', error)}") from error

    def close(self) -> None:
        """End the actors, which would otherwise live on in a process that stays connected to Ray."""
        if self._shares:
            self._shares.release()


def _called(function: Callable[[Item, Feature], Result], item: Item, snapshot: Snapshot) -> Result:
    return function(item, snapshot.opened())


@contextmanager
def joined_cluster(address: str) -> Iterator[RayCluster]:
    """Yield the Ray at an address, or a private one if that is `local`."""
    with connected(address, usable_cores()) as ray, closing(RayCluster(ray)) as cluster:
        yield cluster
