"""Opening on a node the very snapshot of a feature that the driver has."""

import socket
from typing import NamedTuple

from framebank.errors import FramebankError
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.joint import JointFeature
from framebank.pipeline.store.spec import FeatureSpec


class Snapshot(NamedTuple):
    """The folder, the spec and the shards' names of each stored feature that a feature reads."""

    features: list[tuple[StorePath, FeatureSpec, set[str]]]

    @classmethod
    def of(cls, feature: Feature) -> "Snapshot":
        return cls(
            [
                (stored.folder, stored.spec, {shard.path.name for shard in stored.shards})
                for stored in feature.constituents
            ]
        )

    def opened(self, earlier: Feature | None = None) -> Feature:
        """Open the feature, reading only the shards that an `earlier` snapshot of it lacks."""
        known = {stored.folder: stored.shards for stored in earlier.constituents} if earlier else {}
        features = []
        for folder, spec, names in self.features:
            features.append(Feature(folder, spec, known.get(folder, ()), names))
            if names and not features[-1].shards:
                raise FramebankError(
                    f"the node {socket.gethostname()} does not see {folder}, which must be on a shared file system "
                    "or in a bucket"
                )
        return JointFeature(features) if len(features) > 1 else features[0]
