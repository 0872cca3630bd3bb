"""Reading a remote file as a seekable stream, in few requests and with little beyond what is wanted."""

import functools
import threading
from collections.abc import Callable, Hashable, MutableMapping
from concurrent.futures import Future

from framebank.pipeline.remote.network import in_background, result_of
from framebank.pipeline.sources.byte_range import SizedReader

_BLOCK_BYTES = 1 << 16
# The sizes below count blocks. The cache of 64 MiB spares the clips of one file from each fetching its index.
_CACHED = 1024
_DOUBLING_UP_TO = 16
_LONGEST_REQUEST = 128
_READ_AHEAD_AFTER = 64
# A reader that skips the sound between two frames is still reading on.
_SKIPPABLE = 2
_LARGE_READ = 32

_cache_lock = threading.Lock()


@functools.cache
def _cache() -> MutableMapping[tuple[Hashable, int], bytes]:
    from cachetools import LRUCache  # which a host that runs only scripts/gpu.sh may lack

    return LRUCache(_CACHED)


class RangeReader(SizedReader):
    """The bytes from `start` to `stop` of a file. The longer it is read in order, the more it asks for at once.

    `fetch` returns the file's bytes between two positions. `version` tells this content from any other.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], version: Hashable, start: int, stop: int) -> None:
        super().__init__(stop - start)
        self._fetch, self._start, self._key = fetch, start, (version, start, stop)
        self._block_count = -(-self.size // _BLOCK_BYTES)
        self._latest: dict[int, bytes] = {}
        self._run = range(0)
        """The blocks that have been fetched one after another."""
        self._ahead: tuple[range, Future[dict[int, bytes]]] | None = None

    def read_at(self, position: int, count: int) -> bytes:
        if count > _LARGE_READ * _BLOCK_BYTES:
            return self._fetch(self._start + position, self._start + position + count)
        (first, offset), stop = divmod(position, _BLOCK_BYTES), -(-(position + count) // _BLOCK_BYTES)
        return b"".join([self._block(number, stop) for number in range(first, stop)])[offset : offset + count]

    def _block(self, number: int, needed_until: int) -> bytes:
        if self._ahead and number in self._ahead[0]:
            (numbers, future), self._ahead = self._ahead, None
            self._latest = result_of(future)
        elif block := self._latest.get(number) or self._cached(number):
            return block
        else:
            if not self._run.stop <= number <= self._run.stop + _SKIPPABLE:
                self._run = range(number, number)
            numbers = self._next_request(number, needed_until)
            self._latest = self._fetch_blocks(numbers)
        self._run, self._ahead = range(self._run.start, numbers.stop), None
        if len(self._run) >= _READ_AHEAD_AFTER and (following := self._next_request(numbers.stop, 0)):
            self._ahead = following, in_background(functools.partial(self._fetch_blocks, following))
        return self._latest[number]

    def _next_request(self, first: int, needed_until: int) -> range:
        """Return the blocks to fetch from `first` on, which end before any that is cached."""
        length = min(max(1, min(len(self._run), _DOUBLING_UP_TO), len(self._run) // 4), _LONGEST_REQUEST)
        is_small = self._block_count <= _DOUBLING_UP_TO
        stop = self._block_count if is_small else min(max(needed_until, first + length), self._block_count)
        return range(
            first, next((number for number in range(first + 1, stop) if (self._key, number) in _cache()), stop)
        )

    def _cached(self, number: int) -> bytes | None:
        with _cache_lock:
            return _cache().get((self._key, number))

    def _fetch_blocks(self, numbers: range) -> dict[int, bytes]:
        start, stop = numbers.start * _BLOCK_BYTES, min(numbers.stop * _BLOCK_BYTES, self.size)
        data = self._fetch(self._start + start, self._start + stop)
        blocks = {number: data[at * _BLOCK_BYTES : (at + 1) * _BLOCK_BYTES] for at, number in enumerate(numbers)}
        with _cache_lock:
            _cache().update(((self._key, number), block) for number, block in blocks.items())
        return blocks
