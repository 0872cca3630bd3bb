"""From the pairs that rows suggest to the ids that `keep` leaves out."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from framebank.index.duplicates.confirming import DIFFERENT, Confirmer
from framebank.index.duplicates.keeping import CopyMatch, StoredVideo, redundant_videos
from framebank.index.duplicates.pairing import ComparedVideos, Pair, Side
from framebank.index.duplicates.tracks import Tracks, from_tracks
from framebank.pipeline.store.feature import Feature, some_of
from framebank.spelling import option

log = logging.getLogger("framebank")

# Videos that are equally long within this are first tried end to end.
_SAME_LENGTH_SECONDS = 0.5


def ids_left_out(pairs: Sequence[Pair], videos: ComparedVideos, others: ComparedVideos | None) -> set[str]:
    """Return the ids of `videos` that are copied in the rest of them, or in `others`. Warn of unconfirmed copies."""
    twins = list(_equal_files(videos, others))
    judged_ids, other_ids = ({side[place] for side in (*twins, *_ids_of(pairs))} for place in (0, 1))
    judged = _stored(videos.feature, judged_ids if others else judged_ids | other_ids)
    holders = _stored(others.feature, other_ids) if others else judged
    known_twins = [(judged[one], holders[other]) for one, other in twins if one in judged and other in holders]
    matches = [CopyMatch(one, other, 0, (one.span,)) for one, other in known_twins]
    for one, other, _ in pairs:
        if one.video in judged and other.video in holders:
            matches.append(_match(judged[one.video], holders[other.video], one, other))
    if others is None:
        matches += [match.reversed() for match in matches]
    confirm = Confirmer()
    redundant = redundant_videos(list(judged.values()), matches, confirm)
    originals = {match.holder for matches in redundant.values() for match in matches}
    ids_by_reason = defaultdict(list)
    for video in set(judged.values() if others else confirm.unconfirmed) - redundant.keys():
        if (reason := confirm.unconfirmed.get(video, DIFFERENT)) != DIFFERENT or video not in originals:
            ids_by_reason[reason].append(video.id)
    for reason, ids in sorted(ids_by_reason.items()):
        log.warning("kept in spite of a pair, because %s: %s", reason, some_of(ids))
    if others and ids_by_reason:
        log.warning(f"{option('drop_shared')} would leave these out too, as a test set needs")
    return {video.id for video in redundant}


def _ids_of(pairs: Sequence[Pair]) -> Iterator[tuple[str, str]]:
    return ((pair.one.video, pair.other.video) for pair in pairs)


def _equal_files(videos: ComparedVideos, others: ComparedVideos | None) -> Iterator[tuple[str, str]]:
    """Pair each video with another that has its fingerprint and clip. Among many look-alikes, rows can miss it."""
    fields = ["fingerprint", "size", "clip_start", "clip_end"]
    holders = others or videos
    judged_keys, held_keys = (
        side.feature.entries[fields][side.feature.first_entries[side.numbers]] for side in (videos, holders)
    )
    fingerprints, counts = np.unique(held_keys["fingerprint"], return_counts=True)
    # Within one store, each video's fingerprint matches itself.
    is_repeated = (fingerprints != 0) & (counts > (0 if others else 1))
    shared = np.intersect1d(fingerprints[is_repeated], judged_keys["fingerprint"])
    is_judged, is_held = (np.isin(keys["fingerprint"], shared) for keys in (judged_keys, held_keys))
    holder_of = dict(zip(held_keys[is_held].tolist(), holders.feature.ids_of(holders.numbers[is_held]), strict=True))
    for key, video in zip(
        judged_keys[is_judged].tolist(), videos.feature.ids_of(videos.numbers[is_judged]), strict=True
    ):
        if video and (holder := holder_of.get(key)) and (others or holder != video):
            yield video, holder


def _stored(feature: Feature, ids: Iterable[str]) -> dict[str, StoredVideo]:
    numbers = np.array([number for video in ids if (number := feature.number_of(video)) is not None], int)

    def described(tracks: Tracks) -> Iterator[StoredVideo]:
        for track, (video, number) in enumerate(zip(tracks.ids, tracks.numbers.tolist(), strict=True)):
            start, end = tracks.span(track)
            entry = feature.entries[feature.first_entries[number]]
            row_seconds = (end - start) / entry["total_rows"]
            if feature.spec.shots and entry["size"] >= 0:
                # The shots may leave some of the video out, and that would be lost with it.
                start, end = min(start, entry["clip_start"]), max(end, entry["clip_start"] + entry["duration"])
            yield StoredVideo(video, feature, number, (start, end), row_seconds, bool(tracks.is_timed[track]))

    return {video.id: video for video in from_tracks(feature, numbers, described)}


def _match(video: StoredVideo, holder: StoredVideo, side: Side, holder_side: Side) -> CopyMatch:
    match = CopyMatch(video, holder, holder_side.start - side.start, ((side.start, side.end),))
    end_to_end = holder.span[0] - video.span[0]
    is_as_long = abs(video.seconds - holder.seconds) <= _SAME_LENGTH_SECONDS
    is_near = abs(end_to_end - match.offset) < match.offset_error / 2
    return match._replace(offset=end_to_end) if is_as_long and is_near else match
