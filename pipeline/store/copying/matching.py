"""Telling which video of the target each video of the source is, if any.

An origin alone cannot tell: two sites can give one origin to two files, and two origins to one file. So a video is the
one that has its origin and claim, or a link to them; or else its id and content; or else, where a file is not known in
full, its id and nothing that differs.
"""

import itertools
import logging
from collections.abc import Sequence

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.copying.claims import Claims, are_among, find, looked_up
from framebank.pipeline.store.copying.links import read_links
from framebank.pipeline.store.copying.prefixes import Prefix, texts_at
from framebank.pipeline.store.decisions.corrections import paired
from framebank.pipeline.store.feature import Feature, first_of, some_of
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.imported_ids import VideoFacts, are_different
from framebank.spelling import option

log = logging.getLogger("framebank")


class Matches:
    """The videos that the source has or had, numbered in the order of `origins`, and what they are in the target."""

    def __init__(self, source: Store, target: Store, prefix: Prefix, selected: np.ndarray | None) -> None:
        """`selected` has the digests of the ids of a subset."""
        self.source, self.target, self.prefix = Claims(source), Claims(target), prefix
        self.known_links = read_links(target.path)
        self.origins, self.video_of_claim = np.unique(self.source.origins, return_inverse=True)
        self.is_live, self.has_failed = self._having(self.source.is_live), self._having(self.source.is_failure)
        self.is_wanted = np.ones(len(self.origins), bool) if selected is None else self._selected(selected)
        self.usual_origins = prefix.numbers(self.origins)
        """The origin that each video gets in the target, unless it is a video there or another one has that origin."""
        self.target_origins = np.full(len(self.origins), -1)
        self._id_digests = np.full(len(self.source.origins), -1)
        tokens = paired(self.usual_origins[self.video_of_claim], self.source.claimed)
        is_token_known = self._match_by_claims(tokens)
        if len(self.target.origins):
            self._match_by_content()
            self._match_namesakes()
        self.is_known = self.target_origins >= 0
        """Whether the target has the video, or had it."""
        is_displaced = self._place_new_videos(tokens)
        self.is_stored = are_among(self.target_origins, self.target.origins[self.target.is_live])
        """Whether the target has rows of the video."""
        self._refuse_repeats()
        needs_link = ((self.is_known & self.is_wanted) | is_displaced)[self.video_of_claim] & ~is_token_known
        needs_link &= ~self.source.is_failure
        self.new_links = np.stack([tokens[needs_link], self.target_origins[self.video_of_claim[needs_link]]], 1)

    def videos_of(self, origins: np.ndarray) -> np.ndarray:
        """Return the number of the video with each of the source's origins, or -1."""
        if np.array_equal(origins, self.origins):
            return np.arange(len(origins))
        return positions_in(self.origins, origins)

    def claims_of(self, is_meant: np.ndarray) -> np.ndarray:
        """Return the source's claims about some videos."""
        return np.flatnonzero(is_meant[self.video_of_claim])

    def are_in(self, features: list[Feature]) -> np.ndarray:
        """Tell which videos any of these folders of the source names."""
        is_meant = np.array([feature in features for feature in self.source.features])
        return self._having(is_meant.repeat(np.diff(self.source.bounds)))

    def refuse_clashes(self, is_arriving: np.ndarray, leaving: np.ndarray) -> None:
        """Raise if a video that arrives has the id of another. Those with the origins in `leaving` do not count."""
        if not (len(self.target.origins) or self.prefix):
            return
        claims = self.claims_of(is_arriving)
        claims = claims[self.source.is_live[claims]]
        if not len(claims):
            return
        # Videos that share an id in the source are aliases there.
        ours = np.append(self.target_origins[self.is_live & self.is_known], leaving)
        holders = np.flatnonzero(self.target.is_live & ~are_among(self.target.origins, ours))
        clashing = claims[are_among(self._new_id_digests(claims), self.target.field("id_digest", holders))]
        if len(clashing):
            ids = set(self.prefix.ids(_ids_of(self.source, clashing)))
            advice = f"{'another' if self.prefix else 'a'} {option('prefix')} such as site-b/"
            raise FramebankError(
                f"{self.target.store.path}: has other videos under {some_of(ids)}. Give {advice}, leave them out with "
                f"{option('ids')} or {option('where')}, or remove them from one store. Nothing was copied"
            )

    def by_filter(self, tests: Sequence[str], is_taken: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Return the links that say which videos a filter has newly taken, and the ids of those that it now refuses."""
        if not tests:
            return self.new_links[:0], []
        tokens = paired(self.target_origins, np.array([digest("\0".join(sorted(tests)))]))
        was_taken = are_among(tokens, self.known_links[:, 0])
        lapsed = self.claims_of(was_taken & self.is_stored & self.is_live & ~self.is_wanted)
        ids = self.prefix.ids(_ids_of(self.source, lapsed[self.source.is_live[lapsed]]))
        return np.stack([tokens, self.target_origins], 1)[is_taken & ~was_taken], sorted(set(ids))

    def _having(self, is_claim_meant: np.ndarray) -> np.ndarray:
        has_one = np.zeros(len(self.origins), bool)
        has_one[self.video_of_claim[is_claim_meant]] = True
        return has_one

    def _selected(self, id_digests: np.ndarray) -> np.ndarray:
        """Tell which videos these ids stand for: the stored ones, or else those that have failed."""
        source, ids = self.source, self.source.field("id_digest")
        is_named = are_among(ids, id_digests)
        is_failure = source.is_failure & is_named & ~are_among(ids, ids[source.is_live & is_named])
        return self._having(source.is_live & is_named) | (self._having(is_failure) & ~self.is_live)

    def _new_id_digests(self, claims: np.ndarray) -> np.ndarray:
        unread = claims[self._id_digests[claims] < 0]
        self._id_digests[unread] = self.source.read(self.prefix.id_digests, unread)
        return self._id_digests[claims]

    def _match(self, videos: np.ndarray, origins: np.ndarray) -> None:
        """Give each unmatched video the first of these origins that stands beside it, and is not -1."""
        is_new = (origins >= 0) & (self.target_origins[videos] < 0)
        self.target_origins[videos[is_new][::-1]] = origins[is_new][::-1]

    def _match_by_claims(self, tokens: np.ndarray) -> np.ndarray:
        """Match by links and claims, and tell for each token whether the target knows it."""
        target_tokens = paired(self.target.origins, self.target.claimed)
        linked = looked_up(self.known_links[:, 0], self.known_links[:, 1], tokens)
        claimed = looked_up(target_tokens, self.target.origins, tokens)
        self._match(self.video_of_claim, linked)
        self._match(self.video_of_claim, claimed)
        if not self.prefix and len(target_tokens):  # a copy in the other direction may have matched them
            their_tokens, origins = read_links(self.source.store.path).T
            videos = self.videos_of(origins)
            self._match(videos[videos >= 0], looked_up(target_tokens, self.target.origins, their_tokens[videos >= 0]))
        return (linked >= 0) | (claimed >= 0)

    def _match_by_content(self) -> None:
        # Of the videos outside a subset only removals matter.
        has_record = self._having(self.source.is_record)
        claims, contents = self.source.with_content(
            self.claims_of((self.target_origins < 0) & (self.is_wanted | has_record))
        )
        if not len(claims):
            return
        theirs, their_contents = self.target.with_content(np.argsort(~self.target.is_live, kind="stable"))
        is_candidate = are_among(contents, their_contents)
        claims, contents = claims[is_candidate], contents[is_candidate]
        keys = paired(their_contents, self.target.field("id_digest", theirs))
        origins = looked_up(keys, self.target.origins[theirs], paired(contents, self._new_id_digests(claims)))
        videos = self.video_of_claim[claims]
        is_live = self.is_live[videos]
        self._match(videos[is_live], origins[is_live])
        # The removal of a second copy must not take the one that the source has kept.
        is_free = ~is_live & ~are_among(origins, self.target_origins[self.is_live])
        self._match(videos[is_free], origins[is_free])

    def _match_namesakes(self) -> None:
        """Match imported videos, and those of format 1, by the rule that holds within a store."""
        source, target = self.source, self.target
        claims = self.claims_of((self.target_origins < 0) & self.is_wanted & self.is_live)
        claims = claims[source.is_live[claims]]
        if not len(claims):
            return
        holders = np.flatnonzero(target.is_live & ~are_among(target.origins, self.target_origins))
        if not len(holders):
            return
        origins = looked_up(target.field("id_digest", holders), target.origins[holders], self._new_id_digests(claims))
        claims, origins = claims[origins >= 0], origins[origins >= 0]
        own = source.origins[claims]
        differs = are_among(own, source.origins_with_files()) & are_among(origins, target.origins_with_files())
        for feature in (feature for feature in source.features[:-1] if feature.spec.imported):
            theirs = target.store.with_spec(feature.spec)  # the same rows would have been matched by their content
            differs |= (feature.numbers_of_origins(own) >= 0) & (theirs.numbers_of_origins(origins) >= 0)
        claims, origins = claims[~differs], origins[~differs]
        pairs = zip(source.origins[claims].tolist(), origins.tolist(), strict=True)
        is_same = np.fromiter(itertools.starmap(self._may_be_one, pairs), bool)
        self._match(self.video_of_claim[claims[is_same]], origins[is_same])
        if ids := set(self.prefix.ids(_ids_of(source, claims[is_same]))):
            names = first_of(ids, len(ids))
            log.warning("%s: took %s for its own videos with those ids, as nothing differs", target.store.path, names)

    def _may_be_one(self, origin: int, target_origin: int) -> bool:
        def facts(features: list[Feature], origin: int) -> list[VideoFacts]:
            return [VideoFacts.stored(feature, n) for feature in features for n in feature.find("origin", origin)]

        pairs = itertools.product(facts(self.source.features, origin), facts(self.target.features, target_origin))
        return not any(itertools.starmap(are_different, pairs))

    def _place_new_videos(self, tokens: np.ndarray) -> np.ndarray:
        """Give the unmatched videos their origins, and tell which wanted ones get another than the usual."""
        new = np.flatnonzero(~self.is_known)
        self.target_origins[new] = self.usual_origins[new]
        is_taken = np.zeros(len(self.origins), bool)
        is_taken[new] = are_among(self.usual_origins[new], self.target.origins[~self.target.is_failure])
        claims = self.claims_of(is_taken)
        self.target_origins[self.video_of_claim[claims]] = tokens[claims]
        # A file that has only failed cannot be told from the video that the target has from its path.
        self.is_wanted &= ~is_taken | self._having(~self.source.is_failure)
        return is_taken & self.is_wanted

    def _refuse_repeats(self) -> None:
        """Raise if the target has a new video already, under another prefix. One job's claim and the content tell."""
        source, target = self.source, self.target
        if not len(target.origins):
            return
        claims, contents = source.with_content(self.claims_of(~self.is_known & self.is_wanted))
        if not len(claims):
            return
        theirs, their_contents = target.with_content(np.flatnonzero(~are_among(target.origins, self.target_origins)))
        keys = paired(their_contents, target.claimed[theirs])
        is_suspect = are_among(keys, tokens := paired(contents, source.claimed[claims]))
        theirs, keys = theirs[is_suspect], keys[is_suspect]
        found = find(tokens, keys)
        for stored, video in zip(_ids_of(target, theirs), _ids_of(source, claims[found]), strict=True):
            if stored.endswith(video):
                earlier = stored.removesuffix(video)
                advice = f"Give {option('prefix')} {earlier}, as before" if earlier else f"Leave out {option('prefix')}"
            elif video.endswith(stored):
                advice = f"It came from there; leave such videos out with {option('ids')} or {option('where')}"
            else:
                continue
            raise FramebankError(
                f"{target.store.path}: knows {video!r} as {stored!r}, and would hold it twice. {advice}. "
                "Nothing was copied"
            )


def _ids_of(claims: Claims, which: np.ndarray) -> list[str]:
    return claims.read(lambda feature, at: np.array(texts_at(feature, "ids", at), object), which).tolist()
