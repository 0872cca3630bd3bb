"""What earlier copies into a store have found out, and its entries do not show.

A *link* is a pair of numbers: a digest of something in another store, and an origin in this one. It says which video
here a video there is, that a version of its columns there has been merged into a version here,
or that a filter took it.
"""

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.format.entries import digest

_FOLDER = "copies"
_SUFFIX = ".links"


def read_links(store: StorePath) -> np.ndarray:
    """Return a store's links, a row each."""
    folder = store / _FOLDER

    def read(name: str) -> bytes:
        if _name_of(data := (folder / name).read_bytes()) != name:
            raise FramebankError(f"{folder / name}: is damaged. Delete it, and videos are matched by their content")
        return data

    names = sorted(name for name in folder.names() if name.endswith(_SUFFIX) and not name.startswith("."))
    return np.frombuffer(b"".join(folder.each(read, names)), "<i8").reshape(-1, 2)


def write_links(store: StorePath, links: np.ndarray) -> None:
    if data := links.astype("<i8").tobytes():
        (store / _FOLDER / _name_of(data)).publish(data)


def _name_of(data: bytes) -> str:
    return f"{digest(data):016x}{_SUFFIX}"
