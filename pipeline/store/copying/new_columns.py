"""Choosing the entries of columns to copy, and merging those that both stores have changed."""

import numpy as np

from framebank.pipeline.store.copying.claims import are_among, looked_up
from framebank.pipeline.store.copying.matching import Matches
from framebank.pipeline.store.copying.parts import Effect, Part, deciding_entries
from framebank.pipeline.store.copying.prefixes import texts_at
from framebank.pipeline.store.decisions.corrections import History, newest_cells, paired
from framebank.pipeline.store.decisions.metadata import VIDEOS_AT_ONCE
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Kind, digest, fields_of
from framebank.pipeline.store.spec import COLUMNS

_MERGE_SPREAD = 1 << 10


def new_columns(matches: Matches, is_copied: np.ndarray) -> tuple[Part, np.ndarray]:
    """Return the columns and aliases that the target lacks of some videos, and links for the merged versions."""
    feature, theirs = matches.source.store.with_spec(COLUMNS), matches.target.store.with_spec(COLUMNS)
    part = _mapped(matches, feature, is_copied, _not_in(theirs, feature, matches))
    stored = deciding_entries(theirs) if len(part.positions) else part.positions
    stored = stored[are_among(theirs.entries["origin"][stored], part.fields["origin"])]
    rivals = looked_up(theirs.entries["origin"][stored], stored, part.fields["origin"])
    generations, their_generations = part.values("generation"), np.append(theirs.entries["generation"], -1)[rivals]
    is_shown = part.values("kind") == Kind.ROWS
    is_rival_shown = np.append(theirs.entries["kind"] == Kind.ROWS, False)[rivals]
    is_alias = part.values("shots_digest") != 0
    is_new = (generations > their_generations) & np.where(is_shown, ~(is_alias & is_rival_shown), is_rival_shown)
    # A direct entry sets all of its cells at once, so the later of two has the newest of each.
    is_direct = feature.entries["mtime_ns"][part.positions] != 0
    differing = np.flatnonzero(is_shown & is_rival_shown & ~is_alias & ~is_direct & (generations != their_generations))
    keys = part.fields["origin"][differing]
    tokens = paired(paired(keys, generations[differing]), their_generations[differing])
    is_merged = are_among(tokens, matches.known_links[:, 0])
    is_new[differing[is_merged]] = False
    differing, keys, old_generations = differing[~is_merged], keys[~is_merged], generations[differing[~is_merged]]
    for first in range(0, len(differing), VIDEOS_AT_ONCE):
        group = differing[first : first + VIDEOS_AT_ONCE]
        is_new[group] = _merge(part, group, theirs, rivals[group])
    results = np.where(is_new, generations, their_generations)[differing]
    links = np.stack([paired(paired(keys, old_generations), results), keys], 1)[results != old_generations]
    return part.take(is_new), links


def _not_in(theirs: Feature, feature: Feature, matches: Matches) -> np.ndarray:
    """Return the source's deciding entries, less those that the target holds under their videos' usual origins."""
    positions = deciding_entries(feature)
    if not len(theirs.entries):
        return positions
    keys, claimed, stamps, generations = fields_of(feature.entries, "origin", "claimed", "stamp", "generation")
    origins = np.where(stamps, stamps, claimed)
    versions = paired(keys ^ origins ^ matches.prefix.numbers(origins), generations)
    return positions[~are_among(versions[positions], paired(*fields_of(theirs.entries, "origin", "generation")))]


def _mapped(matches: Matches, feature: Feature, is_copied: np.ndarray, positions: np.ndarray) -> Part:
    """Return those of some entries that are about these videos, under the target's origins."""
    keys, claimed, stamps, others = (
        feature.entries[f][positions] for f in ("origin", "claimed", "stamp", "shots_digest")
    )
    is_shot, is_alias = stamps != 0, others != 0
    origins = np.where(is_shot, stamps, claimed)
    videos, partners = matches.videos_of(origins), matches.videos_of(others[is_alias])
    # The number -1, of a video that the source does not have, picks what is appended.
    is_copied, target_origins = np.append(is_copied, False), np.append(matches.target_origins, -1)
    new_origins, new_others, is_kept = target_origins[videos], others.copy(), is_copied[videos]
    new_others[is_alias] = target_origins[partners]
    is_kept[is_alias] &= is_copied[partners] & (new_origins != new_others)[is_alias]
    fields = {
        # Any number will do as a key. This one needs no text, and is the old key again after a copy back.
        "origin": keys ^ origins ^ new_origins ^ others ^ new_others,
        "claimed": np.where(is_shot, claimed, new_origins),
        "stamp": np.where(is_shot, new_origins, 0),
        "shots_digest": new_others,
    }
    effects = np.where(np.append(matches.is_stored, False)[videos] & ~is_alias, Effect.RELABELLED, Effect.NONE)
    return Part(feature, positions, effects, fields, is_shot=is_shot).take(is_kept)


def _merge(part: Part, which: np.ndarray, theirs: Feature, rivals: np.ndarray) -> list[bool]:
    """Merge some entries with the target's under their keys, and tell for each whether the target lacks anything."""
    generations, are_new = part.values("generation"), []
    pairs = zip(_histories(part.feature, part.positions[which]), _histories(theirs, rivals), strict=True)
    for n, stored_at, (sent, stored) in zip(which, theirs.entries["generation"][rivals].tolist(), pairs, strict=True):
        are_new.append(not _covers(stored, sent))
        cells = newest_cells([stored, sent])
        if all(name in stored.cells and stored.cells[name].text == cell.text for name, cell in cells.items()):
            part.effects[n] = Effect.NONE
        if are_new[-1] and not (generations[n] > stored_at and _covers(sent, stored)):
            entry = _merged(stored, sent).entry("", 0, 0)
            # Two copies that merge different cells at once must not give them one generation.
            generations[n] = max(generations[n], stored_at) + 1 + digest(entry.metadata + entry.details) % _MERGE_SPREAD
            part.new_texts("metadata")[n], part.new_texts("details")[n] = entry.metadata, entry.details
            part.values("fingerprint")[n] = 0
    return are_new


def _histories(feature: Feature, positions: np.ndarray) -> list[History]:
    texts = (texts_at(feature, dataset, positions) for dataset in ("metadata", "details", "sources"))
    return list(map(History.of, feature.entries["generation"][positions].tolist(), *texts))


def _covers(one: History, other: History) -> bool:
    """Tell whether a history has all cells of another or newer ones, and has read each of its tables as lately."""
    return newest_cells([one, other]) == one.cells and all(
        any(own.table == reading.table and own.generation >= reading.generation for own in one.readings)
        for reading in other.readings
    )


def _merged(one: History, other: History) -> History:
    readings = {(reading.generation, reading.table): reading for reading in one.readings + other.readings}
    return History(
        newest_cells([one, other]),
        [readings[key] for key in sorted(readings)],
        list(dict.fromkeys(one.older_lines + other.older_lines)),
        list(dict.fromkeys(one.corrections + other.corrections)),
    )
