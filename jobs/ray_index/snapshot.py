"""Opening on a node the very snapshot of a feature that the driver has."""

import socket
from typing import NamedTuple

from framebank.errors import FramebankError
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.joint import JointFeature
from framebank.pipeline.store.spec import FeatureSpec


class Snapshot(NamedTuple):
    """The folder, the spec and the shards' names of each of a feature's members."""

    members: list[tuple[StorePath, FeatureSpec, set[str]]]

    @classmethod
    def of(cls, feature: Feature) -> "Snapshot":
        return cls([(own.folder, own.spec, {shard.path.name for shard in own.shards}) for own in feature.members])

    def opened(self, earlier: Feature | None = None) -> Feature:
        """Open the feature, reading only the shards that an `earlier` snapshot of it lacks."""
        known = {member.folder: member.shards for member in earlier.members} if earlier else {}
        features = []
        for folder, spec, names in self.members:
            features.append(Feature(folder, spec, known.get(folder, ()), names))
            if names and not features[-1].shards:
                raise FramebankError(
                    f"the node {socket.gethostname()} does not see {folder}, which must be on a shared file system "
                    "or in a bucket"
                )
        return JointFeature(features) if len(features) > 1 else features[0]
