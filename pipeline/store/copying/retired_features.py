"""What a copy does about features that one of the stores has removed as a whole."""

import logging

from framebank.errors import FramebankError
from framebank.pipeline.store.copying.claims import are_among
from framebank.pipeline.store.copying.matching import Matches
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.retired import RETIRED, retired_spec
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.retiring import videos_only_in

log = logging.getLogger("framebank")


def removed_in_target(matches: Matches) -> list[Feature]:
    """Return the source's features that the target has removed. They stay out until it makes them again."""
    target = matches.target.store
    specs = {retired_spec(target.path, name) for name in target.retired}
    specs -= {label.spec for label in target.all_labels.values()}
    features = [feature for feature in matches.source.features if feature.spec in specs]
    for feature in features:
        log.info("%s: has removed %s, so that is not copied", target.path, feature.name)
    return features


def removed_in_source(matches: Matches) -> list[str]:
    """Return the names of the target's features that the source has removed, and that hold nothing of the target's own.

    Such a feature has only videos of the source, and no rows from after its removal there.
    """
    source, target, names = matches.source.store, matches.target.store, []
    for name in sorted(source.retired):
        spec = retired_spec(source.path, name)
        if not spec or source.with_spec(spec).shards or not len(feature := target.with_spec(spec)):
            continue
        is_older = feature.generations.max() < (source.path / RETIRED / f"{name}.json").modified_ns()
        if is_older and are_among(feature.origins, matches.target_origins[matches.is_known]).all():
            names.append(feature.name)
        else:
            log.info("%s: stays, although the source has removed it, since it has rows of its own", feature.folder)
    return names


def may_be_retired(store: Store, feature: Feature) -> bool:
    """Tell whether a feature can go without any video's path or columns."""
    try:
        videos_only_in(store, feature, [feature.name])
    except FramebankError:
        log.info("%s: stays, although the source has removed it, since some videos have no other", feature.folder)
        return False
    return True
