"""The routes that describe the store and read its rows."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from fastapi import APIRouter, HTTPException, Response

from framebank.arguments import StrPath
from framebank.jobs.searching.duplicates import duplicates
from framebank.jobs.server.overview import overview, revision_of, sizes
from framebank.jobs.server.parameters import Id, Offset, Seconds, Since, Top, Where
from framebank.jobs.server.responses import json_from_service, json_numbers, json_response
from framebank.jobs.server.service import ServerBusy, Service, settle
from framebank.jobs.server.store_lists import FileCheck, Page, StoreLists
from framebank.pipeline.store.store import Store

MAX_VALUES = 4_000_000
_LINES = 100


class _LongWork:
    """Runs one piece of work at a time, beside the service's thread, and keeps the latest result."""

    def __init__(self, refusal: str | None = None) -> None:
        """Whoever asks for something else meanwhile gets the `refusal` or, without one, the running work's result."""
        self._refusal = refusal
        self._asked: object = None
        self._latest: Future[Any] | None = None

    def result_for(self, asked: object, work: Callable[[], Any], again: bool = False) -> "Future[Any]":
        """Start `work`, unless the latest was `asked` the same and has not failed. `again` starts it even then."""
        latest = self._latest
        if latest and not latest.done():
            if self._refusal and asked != self._asked:
                raise ServerBusy(self._refusal)
            return latest
        if latest and asked == self._asked and not (again or latest.exception()):
            return latest
        self._asked, self._latest = asked, Future[Any]()
        # So that a visitor who leaves does not cancel it for the others.
        self._latest.set_running_or_notify_cancel()
        threading.Thread(target=settle, args=(self._latest, work), daemon=True).start()
        return self._latest


def store_routes(service: Service, store_path: StrPath) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["store"])
    duplicate_search = _LongWork("another search for duplicates is running; try again when it has ended")
    file_search, measuring, lists = _LongWork(), _LongWork(), StoreLists(service.served)

    async def long_result(start: Callable[[], "Future[Any]"]) -> Any:
        return await asyncio.wrap_future(await asyncio.wrap_future(service.call(start)))

    @router.get("/store")
    async def store() -> Response:
        """Features and their coverage, heads, failed files, and recent jobs."""
        heads = [{"name": name, "kind": kind} for name, (_, kind) in service.heads.items()]
        return await json_from_service(service, lambda: overview(service.served, service.library) | {"heads": heads})

    @router.get("/sizes")
    async def store_sizes() -> Response:
        """The store's shots, bytes and columns, and the `revision` that they were counted at."""

        def start() -> "Future[Any]":
            revision, ids = revision_of(service.library.store), service.served.videos()
            return measuring.result_for(revision, lambda: sizes(store_path, ids) | {"revision": revision})

        return await json_response(await long_result(start))

    @router.get("/videos")
    async def videos(since: Since = None, offset: Offset = 0, limit: Top = _LINES) -> Response:
        """The stored videos, the latest arrivals first."""
        return await json_from_service(service, lambda: lists.videos(since, Page(offset, limit)))

    @router.get("/removed")
    async def removed(since: Since = None, offset: Offset = 0, limit: Top = _LINES) -> Response:
        """The removed videos and shots, the latest first."""
        return await json_from_service(service, lambda: lists.removed(since, Page(offset, limit)))

    @router.get("/missing")
    async def missing(kept: bool = False, offset: Offset = 0, limit: Top = _LINES) -> Response:
        """Look for each video's file, and give those that are gone or out of reach. `kept` takes the last check."""

        def start() -> "Future[Any]":
            ids = service.served.videos()
            return file_search.result_for(None, lambda: FileCheck(Store(store_path), ids), again=not kept)

        check = await long_result(start)
        return await json_from_service(service, lambda: check.missing(service.served, Page(offset, limit)))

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

        return await json_response(await long_result(start))

    return router
