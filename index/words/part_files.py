"""The parts of a folder's word index as derived data, and keeping them in step with the folder.

A part names the very transcripts that it was made from, so it cannot be stale: it can only lack some, or have some that
are gone. Its name is the digest of its manifest, which has its files' checksums. One that is absent or damaged costs
only time, so any process may delete any part at any moment.
"""

import functools
import io
import json
import logging
import mmap
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from framebank.errors import FramebankError
from framebank.index.words.part import FORMAT, MANIFEST, Part, size_of, write_part
from framebank.pipeline.store.backends.cache import cached_copy
from framebank.pipeline.store.backends.mapping import may_be_mapped
from framebank.pipeline.store.backends.paths import LocalPath, StorePath
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.decisions.corrections import paired
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.format.listing import DERIVED
from framebank.pipeline.store.job_remarks import counted
from framebank.pipeline.store.transcripts import TextFolder, Transcript, Transcripts
from framebank.pipeline.store.upkeep.leftovers import WORD_PART
from framebank.system.atomic import is_temporary
from framebank.system.cache import stamp_of

log = logging.getLogger("framebank")

PART_SIZE = 50_000_000
"""A part is full at this `size_of`, which bounds the memory of making one."""
SMALL_SIZE = 100_000
"""A part below this size is always merged with new transcripts."""

_NAME = re.compile(WORD_PART)
# Transcripts that are gone still count towards the rarity of words, so a part with more of them is made again.
_MOST_GONE = 0.1
_VIDEOS_WORTH_A_MESSAGE, _RECORDS_WORTH_A_MESSAGE = 1000, 50_000
# Larger files are checked only when they have changed.
_QUICKLY_CHECKED_BYTES = 4 << 20


class UsedPart(NamedTuple):
    part: Part
    counts: np.ndarray
    """For each of the part's videos, whether the snapshot has that transcript, and no earlier part does."""

    @property
    def size(self) -> int:
        return int(self.part.sizes[self.counts].sum())


class PartFiles:
    """The parts for one snapshot of a folder. Where the store cannot be written, the user's cache stands in."""

    def __init__(self, transcripts: Transcripts, folder: TextFolder) -> None:
        self._transcripts, self._folder, feature = transcripts, folder, folder.feature
        self._path = feature.folder.parent / DERIVED / "words" / feature.name
        self._cached_names = cached_copy(str(self._path), "parts")
        self._id_digests = feature.id_digests()[folder.numbers]
        # A part has its videos' ids, and a video can be given another without new rows.
        self._versions = paired(folder.versions, self._id_digests)
        self.added_videos = 0

    def names(self, *, is_fresh: bool) -> set[str]:
        """List the parts, whole or not. Unless `is_fresh`, the store's latest listing answers."""
        names = set(self._names_in_cache())
        with suppress(OSError, FramebankError):
            names.update((self._path if is_fresh else self._path.as_listed()).names())
        return {name for name in names if _NAME.fullmatch(name) or is_temporary(Path(name))}

    def covering(self, known: Sequence[Part] = (), *, purges: bool = False, rebuilds: bool = False) -> list[UsedPart]:
        """Return parts that have each of the folder's transcripts, and make those that are lacking.

        `known` parts need not be opened again. If it `purges`, no file is left with words that the folder has lost.
        """
        listed = self.names(is_fresh=purges)
        parts = {part.name: part for part in known if part.is_intact()}
        for name in () if rebuilds else filter(_NAME.fullmatch, listed - parts.keys()):
            if part := self._opened(name):
                parts[name] = part
        used, is_lacking = self._chosen(list(parts.values()), 0 if purges else _MOST_GONE)
        for part in self._made(np.flatnonzero(is_lacking), used):
            used.append(UsedPart(part, np.ones(len(part.versions), bool)))
        unused = (listed | parts.keys()) - {part.name for part, _ in used}
        # What an outdated snapshot has no use for may be what a newer one needs.
        if unused and (purges or self._folder.feature.is_current()):
            for name in unused:
                if purges or _NAME.fullmatch(name):  # another process may be writing any other
                    self._delete(name, purges)
        return used

    def _chosen(self, parts: list[Part], most_gone: float) -> tuple[list[UsedPart], np.ndarray]:
        """Choose the parts to use, the largest first, and tell for each video whether those lack it."""
        order = np.argsort(self._versions)
        versions, order = self._versions[order], np.append(order, -1)
        # The last place is that of the position -1.
        used, is_lacking = [], np.arange(len(order)) < len(versions)
        for part in sorted(parts, key=lambda part: (-part.sizes.sum(), part.name)):
            positions = order[positions_in(versions, part.versions)]
            candidate = UsedPart(part, is_lacking[positions])
            if part.kind == self._folder.kind and candidate.size >= (1 - most_gone) * part.sizes.sum():
                used.append(candidate)
                is_lacking[positions] = False
        return used, is_lacking[:-1]

    def _made(self, lacking: np.ndarray, used: list[UsedPart]) -> Iterator[Part]:
        """Make parts of the videos at these positions. Parts that the last one absorbs are taken out of `used`.

        It absorbs those that are at most twice its size. So parts stay few, and a transcript is indexed again only
        when that makes its part half as large again.
        """
        name = self._folder.feature.name
        waiting, size, records, is_announced = [], 0, 0, False
        for found in self._read(lacking):
            records += len(found[2].records)
            if not is_announced and (len(lacking) >= _VIDEOS_WORTH_A_MESSAGE or records > _RECORDS_WORTH_A_MESSAGE):
                log.info("%s: indexing the words of %s, once", name, counted(len(lacking), "video"))
                is_announced = True
            waiting.append(found)
            size += size_of(found[2])
            self.added_videos += 1
            if size >= PART_SIZE:
                yield self._saved(waiting)
                waiting, size = [], 0
        if not waiting:
            return
        used.sort(key=lambda other: -other.size)
        while used and used[-1].size <= min(max(2 * size, SMALL_SIZE), PART_SIZE - size):
            absorbed = used.pop()
            size += absorbed.size
            waiting += self._read(np.flatnonzero(np.isin(self._versions, absorbed.part.versions[absorbed.counts])))
        yield self._saved(waiting)

    def _read(self, positions: np.ndarray) -> Iterator[tuple[int, int, Transcript]]:
        numbers = self._folder.numbers[positions]
        keys = zip(self._versions[positions].tolist(), self._id_digests[positions].tolist(), strict=True)
        keys_by_number = dict(zip(numbers.tolist(), keys, strict=True))
        for number, transcript in self._transcripts.read(self._folder, numbers) if len(numbers) else ():
            version, id_digest = keys_by_number[number]
            yield version, id_digest, transcript

    def _saved(self, transcripts: Sequence[tuple[int, int, Transcript]]) -> Part:
        try:
            with tempfile.TemporaryDirectory(prefix="framebank-words-") as temporary:
                made = Path(temporary)
                manifest = write_part(made, transcripts)
                (made / MANIFEST).write_text(json.dumps(manifest))
                name = f"{digest((made / MANIFEST).read_bytes()):016x}"
                self._publish(name, [made / file for file in (*manifest["checksums"], MANIFEST)])
                return self._opened(name) or _checked_part(name, lambda file: io.FileIO(made / file))
        except (OSError, ValueError) as error:  # tantivy raises the latter
            advice = "TMPDIR can name another folder"
            raise FramebankError(
                f"{tempfile.gettempdir()}: words cannot be indexed there: {error}; {advice}"
            ) from error

    def _publish(self, name: str, files: list[Path]) -> None:
        is_stored = False
        with suppress(OSError, FramebankError):
            is_stored = (self._path / name).publish_folder({file.name: file.read_bytes() for file in files})
        if is_stored and may_be_mapped(self._path / name):
            return
        with suppress(OSError, FramebankError):
            for file in files:
                cached_copy(str(self._path / name / file.name)).open(functools.partial(shutil.copyfile, file)).close()
            if not is_stored:
                self._cached_names.write(json.dumps([*self._names_in_cache(), name]).encode())

    def _opened(self, name: str) -> Part | None:
        """Open a part, or return None if it is unfinished, gone, damaged or of another format."""
        for _ in range(2):  # the damage may be in the cache alone
            with suppress(OSError, FramebankError, ValueError):
                return _checked_part(name, lambda file: _on_local_disk(self._path / name / file))
            self._drop_copies(name)
        return None

    def _delete(self, name: str, purges: bool) -> None:
        if name in (names := self._names_in_cache()):
            self._cached_names.write(json.dumps([other for other in names if other != name]).encode())
        try:
            (self._path / name).delete_folder()
        except (OSError, FramebankError) as error:
            if purges:
                log.warning("%s: may have removed videos' words, and cannot be deleted: %s", self._path / name, error)
            elif name not in names:
                return  # without its copies, each search would download it again
        self._drop_copies(name)

    def _drop_copies(self, name: str) -> None:
        files = {MANIFEST}
        copy = cached_copy(str(self._path / name / MANIFEST))
        with suppress(OSError, FramebankError, ValueError, KeyError, TypeError), copy.open(_absent) as manifest:
            files.update(json.load(manifest)["checksums"])
        for file in files:
            cached_copy(str(self._path / name / file)).drop()

    def _names_in_cache(self) -> list[str]:
        return list(json.loads(self._cached_names.read() or "[]"))


def _absent(path: Path) -> None:
    raise FileNotFoundError(path)


def _on_local_disk(path: StorePath) -> io.FileIO:
    """Open a file of a part, or its copy in the cache, so that it may be mapped."""
    if not isinstance(path, LocalPath) or (may_be_mapped(path) and path.exists()):
        return path.open_raw()
    return cached_copy(str(path)).open(functools.partial(shutil.copyfile, path))


def _checked_part(name: str, open_file: Callable[[str], io.FileIO]) -> Part:
    """Open a part, and raise ValueError unless it is whole."""
    with open_file(MANIFEST) as file:
        data = file.readall()
    if digest(data) != int(name, 16) or (manifest := json.loads(data))["format"] != FORMAT:
        raise ValueError(f"{name} is damaged, or of another format")
    with ExitStack() as stack:
        files = {file: stack.enter_context(open_file(file)) for file in manifest["checksums"]}
        for file_name, checksum in manifest["checksums"].items():
            _check(files[file_name], checksum)
        return Part(name, manifest, files)


def _check(file: io.FileIO, checksum: int) -> None:
    stamp = stamp_of(file.fileno())
    is_noted = stamp.size > _QUICKLY_CHECKED_BYTES
    note = cached_copy(f"{checksum:016x}", "checked") if is_noted else None
    if note and note.read() == repr(stamp).encode():
        return
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped, memoryview(mapped) as data:
        if digest(data) != checksum:
            raise ValueError(f"{file.name} does not match its checksum")
    if note:
        note.write(repr(stamp).encode())
