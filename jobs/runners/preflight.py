"""What a Ray node checks before it works: that it sees the driver's store, sources and weights."""

import itertools
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from framebank import __version__
from framebank.errors import FramebankError, VideoError, causes_of
from framebank.pipeline.remote.clients import KeysRefused
from framebank.pipeline.remote.network import Transient
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.store import RUNS
from framebank.pipeline.worker.messages import Setup
from framebank.spelling import spelled

_SAMPLED_ARGUMENTS = 32
_SAMPLED_PER_ARGUMENT = 8
_REMOTE_SOURCES_TRIED = 3
# NFS may take a moment to show another node's new file.
_VISIBLE_WITHIN_SECONDS = 5


@dataclass(frozen=True)
class Preflight:
    setup: Setup
    source_sizes: list[tuple[Source, int]]
    """A sample of the sources, each with the size in bytes that the driver sees."""
    version: str = __version__

    @classmethod
    def of(cls, setup: Setup, sources: Iterable[Source]) -> "Preflight":
        groups = [sources]
        if isinstance(sources, Sources):
            arguments = sources.arguments[:: 1 + len(sources.arguments) // _SAMPLED_ARGUMENTS]
            groups = [sources.narrowed_to(argument) for argument in arguments]
        sample = [source for group in groups for source in itertools.islice(group, _SAMPLED_PER_ARGUMENT)]
        remote = [source for source in sample if source.is_remote()][:_REMOTE_SOURCES_TRIED]
        sample = [source for source in sample if not source.is_remote()] + remote
        return cls(setup, [(source, size) for source in sample if (size := _size_or_none(source)) is not None])

    def check(self, before_worker: bool = False) -> Setup:
        """Return the setup with this node's paths to the steps' files, or raise FramebankError.

        `before_worker` says that a worker is about to start. An outage then passes, since the worker waits it out.
        """
        try:
            with spelled(self.setup.spelling):
                return self._checked(before_worker)
        except FramebankError as error:
            raise FramebankError(f"the node {socket.gethostname()} cannot take part: {error}") from error

    def _checked(self, before_worker: bool) -> Setup:
        if self.version != __version__:
            raise FramebankError(f"it has framebank {__version__}, and the driver {self.version}")
        try:
            self._check_store()
            self._check_access()
        except FramebankError as error:
            if not (before_worker and any(isinstance(cause, Transient | KeysRefused) for cause in causes_of(error))):
                raise
        for source, size in self.source_sizes:
            if not source.is_remote() and _size_or_none(source) != size:
                raise FramebankError(f"it does not see the source {source.path}; mount it at that path on every node")
        return replace(self.setup, steps=tuple(step.on_this_node() for step in self.setup.steps))

    def _check_access(self) -> None:
        """Read a byte of a remote source, to learn whether this node has the credentials and the extra."""
        refusal = None
        for source in (source for source, size in self.source_sizes if source.is_remote() and size):
            try:
                with source.open_range(0, 1) as stream:
                    stream.read()
            except PermissionError as error:
                refusal = error
                continue
            except (OSError, VideoError):
                pass  # a fault that may pass, or that costs only this video
            return
        if refusal:
            raise FramebankError(f"it may not read {refusal.filename}: {refusal.strerror}") from refusal

    def _check_store(self) -> None:
        """Look for this very run's report, which proves that the store is the driver's and not one of the same name."""
        store = self.setup.store
        give_up_at = time.monotonic() + _VISIBLE_WITHIN_SECONDS
        while f"{self.setup.run}.json" not in (store / RUNS).names():
            if time.monotonic() > give_up_at:
                raise FramebankError(f"it does not see the store {store}, which must be on a shared file system")
            time.sleep(0.5)
        if not all(folder.is_writable() for folder in self.setup.folders):
            raise FramebankError(f"it may not write to the store {store}")


def _size_or_none(source: Source) -> int | None:
    with suppress(OSError, VideoError):
        return source.describe().size
    return None
