"""The routes that describe the store and read its rows."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from fastapi import APIRouter, HTTPException, Response

from framebank.arguments import StrPath
from framebank.jobs.searching.duplicates import duplicates
from framebank.jobs.server.overview import overview
from framebank.jobs.server.parameters import Id, Seconds, Where
from framebank.jobs.server.responses import json_from_service, json_numbers, json_response
from framebank.jobs.server.service import ServerBusy, Service, settle

MAX_VALUES = 4_000_000


class _DuplicateSearch:
    """Runs one search for duplicates at a time, beside the service's thread, and keeps the latest result."""

    def __init__(self) -> None:
        self._asked: object = None
        self._latest: Future[Any] | None = None

    def result_for(self, asked: object, search: Callable[[], Any]) -> "Future[Any]":
        """Start `search`, unless the latest one was `asked` the same and has not failed."""
        latest = self._latest
        if latest and asked == self._asked and not (latest.done() and latest.exception()):
            return latest
        if latest and not latest.done():
            raise ServerBusy("another search for duplicates is running; try again when it has ended")
        self._asked, self._latest = asked, Future[Any]()
        # So that a visitor who leaves does not cancel it for the others.
        self._latest.set_running_or_notify_cancel()
        threading.Thread(target=settle, args=(self._latest, search), daemon=True).start()
        return self._latest


def store_routes(service: Service, store_path: StrPath) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["store"])
    duplicate_search = _DuplicateSearch()

    @router.get("/store")
    async def store() -> Response:
        """Features and their coverage, heads, failed files, and recent jobs."""
        heads = [{"name": name, "kind": kind} for name, (_, kind) in service.heads.items()]
        return await json_from_service(service, lambda: overview(service.served, service.library) | {"heads": heads})

    @router.get("/count")
    async def count(where: Where = ()) -> Response:
        """How many videos pass the tests. It tells whether a filter is valid, without a query."""

        def work() -> dict[str, int]:
            return {"videos": service.served.count(where)}

        return await json_from_service(service, work)

    @router.get("/features")
    async def features(video: Id, model: str | None = None, start: Seconds = 0, end: Seconds = 1e7) -> Response:
        """The stored rows of one video, or those that overlap a span."""

        def work() -> dict[str, Any]:
            feature = service.library.store.searched(service.feature_name(model))
            if service.served.check(video) not in feature:
                raise HTTPException(404, f"{feature.name} has no video {video!r}")
            rows = feature[video]
            ends_before_span = (rows.end <= start) & (rows.end > rows.start)
            starts_after_span = rows.start >= end
            # Rows with unknown times (NaN) fail both tests, and so are kept.
            rows = rows.take(~(ends_before_span | starts_after_span))
            if rows.features.size > MAX_VALUES:
                raise HTTPException(413, f"that is more than {MAX_VALUES:,} values; narrow it with start and end")
            shots = {} if rows.shots is None else {"shots": rows.shots.tolist()}
            times = {"start": json_numbers(rows.start), "end": json_numbers(rows.end)}
            return {"video": video, "feature": feature.name, "features": rows.features.tolist()} | times | shots

        return await json_from_service(service, work)

    @router.get("/duplicates")
    async def duplicate_pairs(model: str | None = None, where: Where = ()) -> Response:
        """The pairs of videos that share a stretch. It is computed once for each state of the store."""

        def start() -> "Future[Any]":
            feature = service.library.store.searched(service.feature_name(model))
            ids = service.served.ids_in([feature], where)
            return duplicate_search.result_for(
                (feature, ids), lambda: [] if ids == set() else duplicates(store_path, model=feature.name, ids=ids)
            )

        running = await asyncio.wrap_future(service.call(start))
        return await json_response(await asyncio.wrap_future(running))

    return router
