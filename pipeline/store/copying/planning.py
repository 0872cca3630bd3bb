"""Deciding all that a copy writes, before it writes anything."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from framebank.pipeline.store.copying.matching import Matches
from framebank.pipeline.store.copying.new_columns import new_columns
from framebank.pipeline.store.copying.new_removals import kept_out, kept_out_of, new_removals
from framebank.pipeline.store.copying.new_rows import new_former_places, new_rows
from framebank.pipeline.store.copying.parts import Effect, Part
from framebank.pipeline.store.copying.prefixes import Prefix
from framebank.pipeline.store.copying.retired_features import removed_in_source, removed_in_target
from framebank.pipeline.store.decisions.removals import WHOLE_STORE, scope_of
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.format.receipts import missing_shards
from framebank.pipeline.store.retired import retired_spec
from framebank.pipeline.store.store import Store


@dataclass
class Plan:
    """What a copy writes, in this order."""

    links: np.ndarray
    removals: Part
    columns: Part
    rows: list[Part]
    """With the videos' former places."""
    retired: list[str]
    """The names of the target's features that go, since the source has removed them as a whole."""
    names: dict[str, str]
    """The target's name for each of the source's folders of rows."""
    lost: list[dict[str, str]]
    """The failures that lost shards of the source cause."""
    kept_out: int
    """How many of the wanted videos stay out of the target, or of one of its features, since it has removed them."""
    lapsed: list[str]
    """The target's videos that an earlier copy took by the same filter, and that no longer pass it."""


def plan(source: Store, target: Store, prefix: Prefix, selected: np.ndarray | None, tests: Sequence[str]) -> Plan:
    """Plan a copy between two settled stores, or refuse it.

    `selected` has the digests of a subset's ids, and `tests` the filter, if that alone has chosen them.
    """
    matches, names = Matches(source, target, prefix, selected), _names_in(target, source)
    scopes = {digest(name): digest(target_name) for name, target_name in names.items()}
    is_held = kept_out(matches) & matches.is_wanted
    is_copied = matches.is_wanted & ~is_held
    refused = removed_in_target(matches)
    if refused:  # videos that have no other feature get no columns either
        is_copied &= matches.is_known | matches.are_in([f for f in matches.source.features if f not in refused])
    removals = new_removals(matches, is_copied, scopes)
    is_leaving = (removals.effects == Effect.REMOVED) & (removals.values("shots_digest") == WHOLE_STORE)
    matches.refuse_clashes(is_copied & matches.is_live & ~matches.is_stored, removals.values("claimed")[is_leaving])
    columns, merges = new_columns(matches, is_copied & (matches.is_live | matches.has_failed))
    rows, lost = [new_former_places(matches, removals.feature, is_copied)], list[dict[str, str]]()
    for feature in (feature for feature in source.video_features() if feature not in refused):
        is_taken, held = is_copied.copy(), kept_out_of(matches, feature, scopes, scope_of(feature))
        is_held[held] = matches.is_wanted[held]
        is_taken[held] = is_taken[_lost_videos(matches, feature, selected, lost)] = False
        rows += [new_former_places(matches, feature, is_taken), new_rows(matches, feature, is_taken)]
    members, lapsed = matches.by_filter(tests, is_copied & matches.is_live)
    links = np.concatenate([matches.new_links, merges, members])
    return Plan(links, removals, columns, rows, removed_in_source(matches), names, lost, int(is_held.sum()), lapsed)


def _names_in(target: Store, source: Store) -> dict[str, str]:
    """Foresee the name that `Store.claim` gives each of the source's folders of rows."""
    specs = {name: retired_spec(target.path, name) for name in target.retired}
    specs, names = specs | {name: label.spec for name, label in target.all_labels.items()}, {}
    for feature in source.video_features():
        spec = feature.spec
        new_name = spec.second_name if specs.get(spec.name) else spec.name
        names[feature.name] = name = next((name for name, known in specs.items() if known == spec), new_name)
        specs[name] = spec
    return names


def _lost_videos(
    matches: Matches, feature: Feature, selected: np.ndarray | None, failures: list[dict[str, str]]
) -> np.ndarray:
    """Add a failure for each video that has lost entries with a shard, and return the numbers of those videos."""
    origins = []
    for shard in missing_shards(feature):
        if shard.has_damaged_receipt:
            failures.append({"source": str(shard.path), "error": f"{shard.path}: is missing, and so may be videos"})
        is_meant = np.ones(len(shard.lost), bool)
        if selected is not None:
            is_meant = np.isin([digest(entry.identity.id) for entry in shard.lost], selected)
        ids = dict.fromkeys(entry.identity.id for entry, meant in zip(shard.lost, is_meant, strict=True) if meant)
        error = f"{shard.path}: the shard is missing; extract restores its videos"
        failures += [{"id": video, "error": error} for video in matches.prefix.ids(list(ids))]
        origins += [entry.identity.origin for entry in shard.lost]
    videos = matches.videos_of(np.array(origins, np.int64))
    return videos[videos >= 0]
