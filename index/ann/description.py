"""index.json, which names an index's immutable folders. Replacing it is the one step of a build. Needs no FAISS."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field

from framebank.errors import FramebankError
from framebank.index.ann.parameters import SearchParameters
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.format.entries import digest

MANIFEST = "index.json"
_VERSION = 2
_ABANDONED_SECONDS = 24 * 3600


class Unusable(FramebankError):
    """An index is absent, damaged or of another version. Nothing is lost, since it can be built again."""


@dataclass
class IndexDescription:
    """How an index was made, which folders hold it, and all that tells what a search of it costs.

    `per_row` is true if it has a vector for each row, and false if for each window. `budget` is the memory in bytes
    that the user allowed, or 0 if they set no limit.
    """

    spec: str
    pool: str
    per_row: bool
    factory: str
    lists: int
    code_bytes: int
    budget: int
    trained: str
    """The folder of the projection and the empty index."""
    trained_on_rows: int
    bank: str
    """The version of the bank whose penalties are in its vectors, if any."""
    tuned_on_rows: int = 0
    parts: list[str] = field(default_factory=list)
    rows: int = 0
    """Of the videos that it held when it was built. `units` counts their videos or shots."""
    units: int = 0
    vectors: int = 0
    efforts: dict[str, SearchParameters] = field(default_factory=dict)
    """By the kind of query: `text` or `picture`."""
    over: str = "auto"
    """The level that the user asked for, which a new training keeps."""
    retired: list[str] = field(default_factory=list)
    """Folders that only the index before this one used."""
    version: int = _VERSION

    @classmethod
    def read(cls, folder: StorePath) -> "IndexDescription":
        """Read the manifest in an index's folder, or raise `Unusable`."""
        with reading(folder):
            values = json.loads((folder / MANIFEST).read_bytes())
            if values["version"] != _VERSION:
                raise ValueError("another version of framebank built it")
            if values.pop("checksum") != digest(json.dumps(values)):
                raise ValueError(f"{MANIFEST} does not match its checksum")
            values["efforts"] = {kind: SearchParameters(**effort) for kind, effort in values["efforts"].items()}
            return cls(**values)

    def publish(self, folder: StorePath, replacing: "IndexDescription | None") -> None:
        """Make this the current index. Delete what the replaced one had retired, and what dead builds have left.

        The replaced index stays until the next build: on NFS, deleting a file kills a process that has it mapped.
        """
        used = {self.trained, *self.parts}
        self.retired = sorted({replacing.trained, *replacing.parts} - used) if replacing else []
        values = asdict(self)
        (folder / MANIFEST).publish(json.dumps(values | {"checksum": digest(json.dumps(values))}, indent=2).encode())
        expired = replacing.retired if replacing else []
        for name in set(folder.names()) - used - set(self.retired):
            # Another build may be cleaning up too, and what stays behind does no harm.
            with suppress(OSError, FramebankError):
                if (folder / name).is_dir() and (name in expired or _is_abandoned(folder / name)):
                    (folder / name).delete_folder()

    def size_bytes(self, folder: StorePath) -> int:
        """Return the size of the parts' files together."""
        return sum(part_bytes(folder / part) for part in self.parts)


def part_bytes(folder: StorePath) -> int:
    """Return the size of a part's files together."""
    return sum((folder / name).size_bytes() for name in folder.names())


def _is_abandoned(folder: StorePath) -> bool:
    """Tell whether a folder's files are too old to belong to a build that is still running."""
    written_ns = [(folder / name).modified_ns() for name in folder.names()]
    return bool(written_ns) and time.time() - max(written_ns) / 1e9 > _ABANDONED_SECONDS


@contextmanager
def reading(path: StorePath) -> Iterator[None]:
    """Turn any failure to read an index into `Unusable`."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise Unusable(f"{path}: the index cannot be used ({error}); `framebank index` makes it anew") from error
