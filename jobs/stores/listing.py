"""The job that lists a store's videos, shots or removals."""

import dataclasses
import functools
import logging

from framebank.errors import UsageError
from framebank.options.definition import takes
from framebank.options.stores import ListOptions
from framebank.pipeline.formats.suffixes import chosen_format
from framebank.pipeline.outputs import OutputKind, check_output, published_output
from framebank.pipeline.sources.missing_files import missing_files
from framebank.pipeline.store.changes import Since
from framebank.pipeline.store.decisions.removals import standing_removals
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.inventory import Inventory
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_list import FORMATS, VideoList, is_written_list
from framebank.spelling import option

log = logging.getLogger("framebank")


@takes(ListOptions)
def list_videos(options: ListOptions) -> VideoList:
    """List the stored videos, or their shots, in the order of the videos' ids. With `out`, write the list there too.

    The result is a sequence of dicts, and `to_arrow()` gives it as a table. The file of videos is a manifest.
    """
    if options.deleted and not options.missing:
        raise UsageError(f"{option('deleted')} needs {option('missing')}")
    if options.removed and (options.missing or options.where):
        refused = option("missing" if options.missing else "where")
        raise UsageError(f"{option('removed')} takes no {refused}, since the store keeps little of a removed video")
    if out := options.out:
        format = chosen_format(out, None, FORMATS)
        kind = OutputKind("a list of videos", functools.partial(is_written_list, format))
        check_output(out, kind, inputs=[options.ids])
    store = Store(options.store)
    since = None if options.since is None else Since.parse(store, options.since)
    named = read_ids(options.ids, store, may_be_empty=True)
    while True:
        try:
            found = (
                _removed(store, named, since, options.shots)
                if options.removed
                else _stored(store, named, since, options)
            )
            break
        except FileNotFoundError:  # a compaction has replaced a shard
            store.refresh()
    if out:
        with published_output(out) as temporary, temporary.open("wb") as file:
            found.write(file, format)
    return found


def _stored(store: Store, named: set[str] | None, since: Since | None, options: ListOptions) -> VideoList:
    wanted, videos = selected_ids(store, named, options.where, may_be_empty=True), None
    if wanted is not None:
        video_of = {name: video for f in store.video_features() for name, video in f.videos_of(wanted).items()}
        if unknown := (named or set()) & wanted - video_of.keys():
            log.warning("%s: lacks %s", store.path, some_of(unknown))
        # A filter gives shots where not all of a video passes, and that video must not go into a pipe to `remove`.
        videos = {video for name, video in video_of.items() if options.shots or name == video or name in (named or ())}
    unsure: list[str] = []
    if options.missing:
        missing = missing_files(store, videos, options.deleted)
        for doubt in missing.doubts():
            log.warning("%s", doubt)
        videos, unsure = set(missing.gone), [video for ids in missing.doubtful.values() for video in ids]
    inventory = Inventory.of(store, videos, since)
    found = inventory.shot_list(wanted) if options.shots else inventory.video_list()
    return dataclasses.replace(found.in_order(), unsure=unsure)


def _removed(store: Store, named: set[str] | None, since: Since | None, only_shots: bool) -> VideoList:
    removals = [
        removal
        for removal in standing_removals(store, since)
        if (named is None or removal.id in named or removal.video in named)
        and (removal.scope == "shot" or not only_shots)
    ]
    return VideoList.of_removals(removals).in_order()
