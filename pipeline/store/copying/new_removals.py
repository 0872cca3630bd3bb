"""Choosing the removals to copy, and telling which videos the target's own removals keep out."""

import json

import numpy as np

from framebank.pipeline.store.copying.claims import are_among, highest, looked_up
from framebank.pipeline.store.copying.matching import Matches
from framebank.pipeline.store.copying.parts import Effect, Part, deciding_entries
from framebank.pipeline.store.copying.prefixes import texts_at
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.decisions.removals import ONE_SHOT, WHOLE_STORE, removal_key, scope_of
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Kind
from framebank.pipeline.store.spec import REMOVALS


def kept_out(matches: Matches) -> np.ndarray:
    """Tell which of the source's videos the target has removed: themselves, or their content under another id."""
    source, target = matches.source, matches.target
    records = target.store.with_spec(REMOVALS)
    if not len(records):
        return np.zeros(len(matches.origins), bool)
    claimed = np.full(len(matches.origins), -1)
    np.maximum.at(claimed, matches.video_of_claim[source.is_live], source.claimed[source.is_live])
    is_held = _are_held(matches, np.arange(len(claimed)), claimed, WHOLE_STORE, WHOLE_STORE)
    standing = target.bounds[-2] + np.arange(len(records))
    is_foreign = (target.field("shots_digest", standing) == WHOLE_STORE) & ~are_among(
        target.origins[standing], matches.target_origins
    )
    if is_foreign.any():
        claims, contents = source.with_content(matches.claims_of(~matches.is_known))
        is_held[matches.video_of_claim[claims[are_among(contents, target.with_content(standing[is_foreign])[1])]]] = (
            True
        )
    return is_held & (matches.is_live | matches.has_failed)


def kept_out_of(matches: Matches, feature: Feature, scopes: dict[int, int], scope: int) -> np.ndarray:
    """Return the numbers of the videos that the target has removed from this feature alone."""
    if not len(matches.target.store.with_spec(REMOVALS)):
        return np.zeros(0, int)
    videos = matches.videos_of(feature.origins)
    return videos[_are_held(matches, videos, feature.generations, scope, scopes[scope])]


def _are_held(matches: Matches, videos: np.ndarray, times: np.ndarray, scope: int, target_scope: int) -> np.ndarray:
    """Tell which videos, stored at these times, have a removal in the target that no later restoring has undone.

    A site that extracts a file by itself has not restored it, however late that is.
    """
    records, own = (side.store.with_spec(REMOVALS) for side in (matches.target, matches.source))
    standing, lifted = records.entries[records.first_entries], own.entries[own.catalogue.removals]
    standing = standing[standing["shots_digest"] == target_scope]
    removed_at = looked_up(standing["claimed"], standing["generation"], matches.target_origins[videos])
    is_restored = are_among(matches.origins[videos], lifted["claimed"][lifted["shots_digest"] == scope])
    return (removed_at >= 0) & ~(is_restored & (times > removed_at))


def new_removals(matches: Matches, is_copied: np.ndarray, scopes: dict[int, int]) -> Part:
    """Return the removals that the target lacks: of copied videos, and of any other that it has.

    `scopes` has the target's scope for each of the source's features.
    """
    feature, theirs = (side.store.with_spec(REMOVALS) for side in (matches.source, matches.target))
    positions = deciding_entries(feature)
    videos = matches.videos_of(feature.entries["claimed"][positions])
    stands = feature.entries["kind"][positions] != Kind.REMOVED
    is_meant = is_copied[videos] | (stands & matches.is_known[videos])
    positions, origins = positions[is_meant], matches.target_origins[videos[is_meant]]
    # In the target the video may have a second origin, as an imported one.
    takes_all = np.flatnonzero(stands[is_meant] & (feature.entries["shots_digest"][positions] == WHOLE_STORE))
    aliases, of_alias = Metadata(matches.target.store).aliases_of(origins[takes_all])
    is_unsent = ~are_among(aliases, matches.target_origins)
    positions = np.append(positions, positions[takes_all[of_alias[is_unsent]]])
    order = np.argsort(positions, kind="stable")
    positions, origins = positions[order], np.append(origins, aliases[is_unsent])[order]

    entries = feature.entries[positions]
    stands, is_shot = entries["kind"] != Kind.REMOVED, entries["shots_digest"] == ONE_SHOT
    new_scopes = entries["shots_digest"].copy()
    for scope, target_scope in scopes.items():
        new_scopes[entries["shots_digest"] == scope] = target_scope
    keys = entries["origin"] ^ entries["claimed"] ^ origins
    remade = np.flatnonzero(~is_shot & ((origins != entries["claimed"]) | (new_scopes != entries["shots_digest"])))
    keys[remade] = list(map(removal_key, origins[remade].tolist(), new_scopes[remade].tolist()))
    stored = deciding_entries(theirs)
    stored_at = looked_up(theirs.entries["origin"][stored], theirs.entries["generation"][stored], keys)
    rows_at = _times_of_rows(matches, origins, new_scopes)
    # Rows that the target made later would pass for restored ones, although nobody there has heard of the removal.
    generations = np.maximum(entries["generation"], np.where(stands & (stored_at < 0) & ~is_shot, rows_at + 1, 0))
    was_standing = are_among(keys, theirs.origins)
    takes_rows = stands & ~was_standing & (rows_at >= 0) & ((rows_at < generations) | is_shot)
    fields = {"origin": keys, "claimed": origins, "shots_digest": new_scopes, "generation": generations}
    fields["kind"] = np.where(stands, Kind.ROWS, Kind.REMOVED)  # a removal that was moved comes as one entry
    part = Part(feature, positions, np.where(takes_rows, Effect.REMOVED, Effect.NONE), fields, is_shot=is_shot)
    part = part.take(generations > stored_at)
    if matches.prefix:
        _prefix_details(matches, part)
    return part


def _times_of_rows(matches: Matches, origins: np.ndarray, scopes: np.ndarray) -> np.ndarray:
    """Return the generation that a removal with each scope must exceed to hide the target's rows, or -1 for no rows."""
    target = matches.target
    times = highest(target.origins[target.is_live], target.claimed[target.is_live], origins)
    times[~np.isin(scopes, [WHOLE_STORE, ONE_SHOT])] = -1
    for feature in target.features[:-1]:
        if len(meant := np.flatnonzero(scopes == scope_of(feature))):
            generations = np.append(feature.generations, -1)[feature.numbers_of_origins(origins[meant])]
            times[meant] = np.maximum(times[meant], generations)
    return times


def _prefix_details(matches: Matches, part: Part) -> None:
    """Map the ids that the removal of a shot has in its details."""
    shots = np.flatnonzero(part.values("shots_digest") == ONE_SHOT)
    for n, text in zip(shots.tolist(), texts_at(part.feature, "details", part.positions[shots]), strict=True):
        if details := json.loads(text or "{}"):
            details["video"] = matches.prefix.ids([details["video"]])[0]
            details["twins"] = matches.prefix.shot_ids(details.get("twins", []))
            part.new_texts("details")[n] = json.dumps(details)
