"""Choosing the entries to copy from a folder of rows."""

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.copying.claims import are_among, highest
from framebank.pipeline.store.copying.matching import Matches
from framebank.pipeline.store.copying.parts import Effect, Part
from framebank.pipeline.store.copying.prefixes import texts_at
from framebank.pipeline.store.decisions.corrections import paired
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Kind, digest

_PLACE = ("source_digest", "mtime_ns", "stamp", "claimed", "site")


def new_rows(matches: Matches, feature: Feature, is_copied: np.ndarray) -> Part:
    """Return the rows, moves, failures and hidings of some videos that the target neither has nor outranks.

    Rows that are not whole yet are left for a later copy.
    """
    catalogue, theirs = feature.catalogue, matches.target.store.with_spec(feature.spec)
    videos = np.full(len(feature.entries), -1)
    of_numbers = matches.videos_of(feature.origins)
    videos[catalogue.locations] = of_numbers
    videos[catalogue.chunks] = of_numbers.repeat(np.diff(catalogue.bounds))
    others = np.concatenate([catalogue.twins, catalogue.removals, catalogue.failures])
    videos[others] = matches.videos_of(feature.entries["origin"][others])
    positions = np.flatnonzero(np.append(is_copied, False)[videos])
    videos = videos[positions]
    origins, kinds = matches.target_origins[videos], feature.entries["kind"][positions]
    is_new = ~_are_outranked(feature, positions, origins, kinds, theirs)
    positions, videos, origins, kinds = positions[is_new], videos[is_new], origins[is_new], kinds[is_new]

    is_stored = matches.is_stored[videos]
    effects = np.where(kinds == Kind.ROWS, np.where(is_stored, Effect.EXTENDED, Effect.ADDED), Effect.NONE)
    effects[(kinds == Kind.MOVED) & is_stored] = Effect.MOVED
    site = np.array([digest(matches.prefix.text or str(matches.source.store.path))])
    part = Part(
        feature, positions, effects, {"origin": origins, "site": paired(feature.entries["site"][positions], site)}
    )
    if feature.dim and theirs.dim not in (0, feature.dim) and (kinds == Kind.ROWS).any():
        raise FramebankError(
            f"{theirs.folder}: its rows have {theirs.dim} numbers, and those of {feature.folder} have {feature.dim}. "
            "Nothing was copied"
        )
    if matches.prefix and feature.spec.shots:
        part.fields["shots_digest"] = matches.prefix.shots_digests(feature, positions)
    if not is_stored.any():
        return part
    numbers = theirs.numbers_of_origins(origins)
    held = np.flatnonzero((numbers >= 0) & (kinds == Kind.ROWS))
    stored, is_same = theirs.first_entries[numbers[held]], np.zeros(len(positions), bool)
    is_same[held] = True
    for name in ("fingerprint", "shots_digest"):
        is_same[held] &= part.values(name)[held] == theirs.entries[name][stored]
    effects[held] = Effect.REPLACED
    is_joined = is_stored & (origins != matches.usual_origins[videos])
    has_own_place = _keep_own_places(matches, part, np.flatnonzero(is_joined))
    # A job's moves only repeat the path where a file's time stamp has changed.
    moves = np.flatnonzero((numbers >= 0) & (kinds == Kind.MOVED))
    paths = theirs.entries["source_digest"][theirs.catalogue.locations[numbers[moves]]]
    effects[moves[paths == part.values("source_digest")[moves]]] = Effect.NONE
    # A move counts only with its rows' digest of shots, and the target may have made those rows itself.
    alone = moves[~are_among(origins[moves], origins[kinds == Kind.ROWS])]
    part.values("shots_digest")[alone] = theirs.entries["shots_digest"][theirs.first_entries[numbers[alone]]]
    return part.take(~(has_own_place & (is_same | (kinds != Kind.ROWS))))


def new_former_places(matches: Matches, feature: Feature, is_copied: np.ndarray) -> Part:
    """Return the paths that some videos were taken away from, which keep an old manifest from taking them back."""
    positions = np.flatnonzero(feature.entries["shots_digest"] < 0)
    videos = matches.videos_of(feature.entries["claimed"][positions])
    is_meant = np.append(is_copied, False)[videos]
    positions, origins = positions[is_meant], matches.target_origins[videos[is_meant]]
    keys = feature.entries["origin"][positions] ^ feature.entries["claimed"][positions] ^ origins
    theirs = matches.target.store.with_spec(feature.spec).entries
    is_new = feature.entries["generation"][positions] > highest(theirs["origin"], theirs["generation"], keys)
    return Part(feature, positions, np.full(len(keys), Effect.NONE), {"origin": keys, "claimed": origins}).take(is_new)


def _are_outranked(
    feature: Feature, positions: np.ndarray, origins: np.ndarray, kinds: np.ndarray, theirs: Feature
) -> np.ndarray:
    """Tell which entries the target has, or has something newer than. `origins` are the target's."""
    if not len(theirs.entries):
        return np.zeros(len(positions), bool)
    catalogue, generations = theirs.catalogue, feature.entries["generation"][positions]
    whole = np.concatenate([theirs.first_entries, catalogue.removals, catalogue.twins])
    moves = np.flatnonzero(theirs.entries["kind"] == Kind.MOVED)
    is_outranked = np.zeros(len(positions), bool)
    for rivals, lowest_kind in ((whole, Kind.ROWS), (moves, Kind.MOVED), (catalogue.failures, Kind.FAILED)):
        which = np.flatnonzero((kinds >= lowest_kind) & ~is_outranked)
        newest = highest(theirs.entries["origin"][rivals], theirs.entries["generation"][rivals], origins[which])
        is_outranked[which] = generations[which] <= newest
    if len(catalogue.unfinished):  # a killed copy has brought some chunks of a video

        def chunks(of: Feature, positions: np.ndarray, tokens: np.ndarray) -> np.ndarray:
            for name in ("generation", "first_row", "count"):
                tokens = paired(tokens, of.entries[name][positions])
            return tokens

        brought = chunks(theirs, catalogue.unfinished, theirs.entries["origin"][catalogue.unfinished])
        is_outranked |= are_among(chunks(feature, positions, origins), brought)
    return is_outranked


def _keep_own_places(matches: Matches, part: Part, joined: np.ndarray) -> np.ndarray:
    """Give entries the path at which the target has found the same file by itself, and tell which those are."""
    has_own_place = np.zeros(len(part.positions), bool)
    if not len(joined):
        return has_own_place
    sent_claims = paired(matches.target_origins[matches.video_of_claim], matches.source.claimed)
    origins = part.fields["origin"]
    for theirs in matches.target.store.extracted_features:
        numbers = theirs.numbers_of_origins(origins[joined])
        which, locations = joined[numbers >= 0], theirs.catalogue.locations[numbers[numbers >= 0]]
        places = theirs.entries[locations]
        is_own = ~are_among(paired(origins[which], places["claimed"]), sent_claims) & (places["stamp"] != 0)
        is_own &= (places["fingerprint"] == part.values("fingerprint")[which]) & ~has_own_place[which]
        which = which[is_own]
        has_own_place[which] = True
        for name in _PLACE:
            part.values(name)[which] = places[name][is_own]
        part.new_texts("sources")[which] = texts_at(theirs, "sources", locations[is_own])
    return has_own_place
