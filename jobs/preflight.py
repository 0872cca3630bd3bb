"""What a node checks before it works: that it sees what the driver sees."""

import itertools
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from framebank import __version__
from framebank.extractors import registry
from framebank.extractors.errors import FramebankError
from framebank.pipeline.sources import Sources
from framebank.pipeline.store.store import RUNS
from framebank.pipeline.work.messages import Setup

_SAMPLED_ARGUMENTS = 32
# NFS may take a moment to show another node's new file.
_VISIBLE_WITHIN_SECONDS = 5


@dataclass(frozen=True)
class Preflight:
    setup: Setup
    source_sizes: dict[str, int]
    version: str = __version__

    @classmethod
    def of(cls, setup: Setup, sources: Sources) -> "Preflight":
        sizes = {}
        for argument in sources.arguments[:: 1 + len(sources.arguments) // _SAMPLED_ARGUMENTS]:
            for source in itertools.islice(Sources([argument]), 8):
                with suppress(OSError):
                    sizes[source.path] = os.path.getsize(source.path)
        return cls(setup, sizes)

    def check(self) -> Setup:
        """The setup with this node's own paths to the weights."""
        try:
            if self.version != __version__:
                raise FramebankError(f"it has framebank {__version__}, and the driver {self.version}")
            self._check_store()
            for path, size in self.source_sizes.items():
                if not os.path.exists(path) or os.path.getsize(path) != size:
                    raise FramebankError(f"it does not see the source {path}; mount it at that path on every node")
            targets = [replace(target, checkpoint=registry.resolve(target.reference)) for target in self.setup.targets]
            for target in targets:
                if target.checkpoint.digest != target.spec.weights:
                    raise FramebankError(f"its {target.checkpoint.path} are not the driver's weights")
        except FramebankError as error:
            raise FramebankError(f"the node {socket.gethostname()} cannot take part: {error}") from error
        return replace(self.setup, targets=tuple(targets))

    def _check_store(self) -> None:
        """The report of this very run proves that the folder is the driver's, and not one of the same name."""
        store = self.setup.targets[0].folder.parent
        give_up_at = time.monotonic() + _VISIBLE_WITHIN_SECONDS
        while not any(Path(store, RUNS).glob(f"{self.setup.run}*")):
            if time.monotonic() > give_up_at:
                raise FramebankError(f"it does not see the store {store}, which must be on a shared file system")
            time.sleep(0.5)
        if not all(os.access(target.folder, os.W_OK) for target in self.setup.targets):
            raise FramebankError(f"it may not write to the store {store}")
