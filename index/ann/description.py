"""index.json, which names an index's immutable folders. A build takes effect by replacing it. Needs no FAISS."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace

from framebank.errors import FramebankError
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.format.entries import digest

DESCRIPTION_FILE = "index.json"
_VERSION = 2
# The fields that have another name in index.json.
_KEYS = {"subindexes": "parts", "parameters": "efforts"}
_ABANDONED_SECONDS = 24 * 3600
# To reach n times as deep into the ranking, n to this power times the lists are visited.
_LISTS_BY_DEPTH = 0.35
# Fewer hits save candidates less than in proportion, and no lists. They need wider margins, since the best vectors are
# the ones that the codes fit worst. These are powers too.
_FEWER_CANDIDATES, _WIDER_MARGINS = 0.5, -0.1


@dataclass(frozen=True)
class SearchParameters:
    """For `top` hits, the lists to visit (FAISS's `nprobe`) and the candidates to ask each sub-index for (its `k`).

    A candidate is rescored if its approximate score is within `margin` of the last hit's, and within `unit_margin` of
    the best candidate of the same video or shot.
    """

    top: int
    lists: int
    candidates: int
    margin: float
    unit_margin: float
    rows: float = 0.0
    """The mean number of rows that are rescored. This and the next two are measured."""
    recall: float = 0.0
    misplaced: float = 0.0
    """The share of the hits that lack their best window, so that they have another window's score and span."""

    def scaled(self, top: int, share: float = 1.0) -> "SearchParameters":
        """Return the parameters for another number of hits, among the `share` of the rows that a filter keeps."""
        depth, more_hits = top / self.top / share, top / self.top
        widening = min(depth, 1) ** _WIDER_MARGINS
        return replace(
            self,
            top=top,
            lists=math.ceil(self.lists * max(depth, 1) ** _LISTS_BY_DEPTH),
            candidates=math.ceil(self.candidates * share * max(depth, depth**_FEWER_CANDIDATES)),
            margin=self.margin * widening,
            unit_margin=self.unit_margin * widening,
            rows=self.rows * max(more_hits, more_hits**_FEWER_CANDIDATES),
        )

    def deeper(self, factor: float) -> "SearchParameters":
        """Return the parameters for the same hits, where they take `factor` times the candidates."""
        lists = math.ceil(self.lists * factor**_LISTS_BY_DEPTH)
        return replace(self, lists=lists, candidates=math.ceil(self.candidates * factor))


class Unusable(FramebankError):
    """An index is absent, damaged or of another version. Nothing is lost, since it can be built again."""


@dataclass
class IndexDescription:
    """How an index was made, which folders hold it, and the sizes that tell what a search of it costs.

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
    subindexes: list[str] = field(default_factory=list)
    rows: int = 0
    """The rows of the videos that the index held when it was built. `units` counts those videos, or their shots."""
    units: int = 0
    vectors: int = 0
    parameters: dict[str, SearchParameters] = field(default_factory=dict)
    """The tuned search parameters, by the kind of query: `text` or `picture`."""
    over: str = "auto"
    """The level that the user asked for, which a new training keeps."""
    retired: list[str] = field(default_factory=list)
    """Folders that only the index before this one used."""
    version: int = _VERSION

    @classmethod
    def read(cls, folder: StorePath) -> "IndexDescription":
        """Read the description in an index's folder, or raise `Unusable`."""
        with reading(folder):
            values = json.loads((folder / DESCRIPTION_FILE).read_bytes())
            if values["version"] != _VERSION:
                raise ValueError("another version of framebank built it")
            if values.pop("checksum") != digest(json.dumps(values)):
                raise ValueError(f"{DESCRIPTION_FILE} does not match its checksum")
            values["subindexes"] = values.pop("parts")
            values["parameters"] = {kind: SearchParameters(**tuned) for kind, tuned in values.pop("efforts").items()}
            return cls(**values)

    def publish(self, folder: StorePath, replacing: "IndexDescription | None") -> None:
        """Make this the current index, and delete the folders that were retired earlier or that dead builds left.

        The replaced index stays until the next build: on NFS, deleting a file kills a process that has it mapped.
        """
        used = {self.trained, *self.subindexes}
        self.retired = sorted({replacing.trained, *replacing.subindexes} - used) if replacing else []
        values = {_KEYS.get(name, name): value for name, value in asdict(self).items()}
        (folder / DESCRIPTION_FILE).publish(
            json.dumps(values | {"checksum": digest(json.dumps(values))}, indent=2).encode()
        )
        expired = replacing.retired if replacing else []
        for name in set(folder.names()) - used - set(self.retired):
            # Another build may be cleaning up too, and what stays behind does no harm.
            with suppress(OSError, FramebankError):
                if (folder / name).is_dir() and (name in expired or _is_abandoned(folder / name)):
                    (folder / name).delete_folder()

    def size_bytes(self, folder: StorePath) -> int:
        """Return the size of the sub-indexes' files together."""
        return sum(subindex_bytes(folder / subindex) for subindex in self.subindexes)


def subindex_bytes(folder: StorePath) -> int:
    """Return the size of a sub-index's files together."""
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
