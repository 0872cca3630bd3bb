"""Opening a store for searching, in this process or on Ray."""

from collections.abc import Iterator
from contextlib import contextmanager

from framebank.arguments import StrPath
from framebank.index.search.keeping import library_of
from framebank.index.search.library import Library


@contextmanager
def opened_library(store: StrPath, ray: str | None) -> Iterator[Library]:
    """Yield a store's library. With the address of a Ray, or `local`, its indexes are held there until the end."""
    if not ray:
        with library_of(store) as library:
            yield library
        return
    from framebank.jobs.ray_index.cluster import joined_cluster

    # A wrong store is refused before Ray is started.
    library = Library(store)
    with joined_cluster(ray) as library.cluster:
        yield library
