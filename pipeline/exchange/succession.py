"""Which export follows which, so that an import notices one that was skipped.

An export covers a stretch of the times at which its store's entries were `written`: after `follows`, up to `until`.
A store keeps an empty file for each stretch that it has imported.
"""

import datetime
import re
import secrets
from contextlib import suppress

import numpy as np

from framebank.pipeline.exchange.description import Description
from framebank.pipeline.store.changes import Since
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import RUNS, Store
from framebank.spelling import option

_SENDER = "sender"
_UNKNOWN = "0"
_RECEIVED = re.compile(r"([0-9a-f]+)-([0-9a-f]+)-(\d+)-(\d+)\.received")


def described_stretch(store: Store, feature: Feature, since: Since | None, may_write: bool) -> Description:
    """Return the keys of a description that say whose export it is, what it follows and where it ends."""
    follows = until = 0
    for folder in (feature, Metadata(store).feature):
        written = folder.entries["written"]
        until = max(until, int(written.max(initial=0)))
        follows = max(follows, int(np.max(written, where=~since.are_new(folder), initial=0))) if since else 0
    return {"sender": _sender(store, may_write), "follows": follows, "until": until}


def _sender(store: Store, may_write: bool) -> str:
    """Return the random name by which receivers tell this store's exports from another's."""
    file = store.path / RUNS / _SENDER
    with suppress(FileNotFoundError):
        return file.read_bytes().decode()
    if not may_write:
        return _UNKNOWN
    file.publish((name := secrets.token_hex(8)).encode())
    return name


def gap_before(store: Store, spec: FeatureSpec, description: Description) -> str | None:
    """Say what a feature lacks, if it has imported no export that reaches to where this one begins."""
    if not (follows := description.get("follows")):
        return None
    reached, sender = [], description["sender"]
    for match in filter(None, map(_RECEIVED.fullmatch, (store.path / RUNS).names())):
        first, last = int(match[3]), int(match[4])
        is_same_sender = sender == match[2] or _UNKNOWN in (sender, match[2]) or last == follows
        if match[1] == _key(spec) and is_same_sender and first < follows:
            reached.append(last)
    if max(reached, default=0) >= follows:
        return None
    cause = f"holds only what changed since {description.get('since')}, and no export up to then was imported"
    if not any(reached):
        return f"{cause}. Import a whole export too"
    time = datetime.datetime.fromtimestamp(max(reached) // 10**9, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return f"{cause}. Import the one that was skipped, or ask for one with {option('since', time)}"


def note_received(store: Store, spec: FeatureSpec, description: Description) -> None:
    """Record that a feature has imported an export."""
    if "until" in description:
        name = "{}-{sender}-{follows}-{until}.received".format(_key(spec), **description)
        # The description is another team's text, and must not choose a path.
        if _RECEIVED.fullmatch(name):
            (store.path / RUNS / name).publish(b"")


def _key(spec: FeatureSpec) -> str:
    return f"{digest(spec.to_json()):x}"
