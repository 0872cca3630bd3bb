"""Narrowing a command to part of a store, by `--ids` and `--where`."""

from collections.abc import Callable, Container, Sequence

from framebank.errors import FramebankError
from framebank.pipeline.formats.conditions import Where, parse_where
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.id_lists import Ids, read_ids
from framebank.pipeline.store.metadata import Metadata
from framebank.pipeline.store.store import Store


def passing(store: Store, where: Where, among: Container[str] | None = None) -> Callable[[str], bool]:
    """Return the function that tells whether the video with an id passes `where`, by the store's metadata of now.

    If it will be asked only about some videos, `among` has their ids, and no error quotes the cell of another.
    """
    if not (tests := parse_where(where)):
        return lambda video: True
    metadata = Metadata(store)
    return tests.bind(metadata, store.path, metadata.column_names, among).by_name()


def selected_ids(
    store: Store, ids: Ids | None, where: Where, features: Sequence[Feature] | None = None, may_be_empty: bool = False
) -> set[str] | None:
    """Return the ids that a command is narrowed to, or None for all.

    Without `ids`, `where` chooses among the videos of `features`, or else among all that are stored or have failed.
    """
    wanted, texts = read_ids(ids, store), parse_where(where).texts
    if not texts:
        return wanted
    if wanted is not None:
        video_of = {name: video for feature in store.features for name, video in feature.videos_of(wanted).items()}
        passes = passing(store, texts, {video_of.get(name, name) for name in wanted})
        selected = {name for name in wanted if passes(video_of.get(name, name))}
    else:
        videos = {name for feature in features or store.features for name in feature.ids}
        if not features:
            videos |= {entry.identity.id for feature in store.features for entry in feature.failures()}
        selected = set(filter(passing(store, texts, videos), videos))
    if not (selected or may_be_empty):
        raise FramebankError(f"{store.path}: no video has {' and '.join(texts)}")
    return selected


def selected_with_shots(store: Store, ids: Ids | None, where: Where, features: Sequence[Feature]) -> set[str] | None:
    """Return `selected_ids` and, where `where` has chosen videos, their shots, which annotations may be about."""
    selected = selected_ids(store, ids, where, features)
    if selected and where:
        for feature in (feature for feature in features if feature.spec.shots):
            selected |= {shot for block in feature.blocks(feature.videos_of(selected)) for shot in block.ids}
    return selected
