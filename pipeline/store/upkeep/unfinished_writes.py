"""Finishing what killed, concurrent or older writers left undone.

Every command that writes calls `settle` before its work, and a job calls it afterwards too.
"""

import logging
from typing import NamedTuple

from framebank.pipeline.store.decisions.removals import finish_removals
from framebank.pipeline.store.decisions.removed_shots import finish_shot_removals
from framebank.pipeline.store.feature import first_of
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.receipts import restore_from_receipts
from framebank.pipeline.store.spec import COLUMNS, REMOVALS
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.across_features import settle_ids
from framebank.pipeline.store.upkeep.imported_ids import settle_namesakes
from framebank.pipeline.store.upkeep.migration import migrate
from framebank.pipeline.store.upkeep.retiring import finish_retiring

log = logging.getLogger("framebank")


class Settled(NamedTuple):
    """The ids of the videos and shots that `settle` has changed."""

    removed: set[str]
    joined: list[str]
    """Those that are now taken to be an imported video too."""
    renamed: list[str]
    """The new ids of those that had the id of another, imported video."""


def settle(store: Store) -> Settled:
    """Mend lost columns and removals, migrate old ones, finish removals and settle clashes of ids.

    `store` is refreshed if anything is written.
    """
    for name in [name for name, label in store.all_labels.items() if label.spec in (COLUMNS, REMOVALS)]:
        restore_from_receipts(store, name, new_run_name())
    finish_retiring(store)
    migrate(store)
    removed = finish_removals(store)
    settle_ids(store)
    joined, renamed = settle_namesakes(store)
    if renamed:
        names = first_of(renamed, len(renamed))
        log.warning("%s: an imported video and a different one had one id, so the later is now %s", store.path, names)
    # After the ids, since a shot's removal holds for the aliases of its video too.
    return Settled(removed | finish_shot_removals(store), joined, renamed)
