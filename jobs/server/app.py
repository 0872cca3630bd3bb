"""Putting the server together, and running it."""

import asyncio
import logging
import re
import socket
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import prometheus_client as prometheus
import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import framebank
from framebank.arguments import listed
from framebank.errors import FramebankError, UsageError
from framebank.jobs.ray_index.cluster import joined_cluster
from framebank.jobs.ray_index.placement import SubindexUnavailable
from framebank.jobs.server.guard import Guard, is_loopback
from framebank.jobs.server.media import Media, VideoReplaced
from framebank.jobs.server.media_routes import media_routes
from framebank.jobs.server.parameters import UPLOADS_AT_ONCE, refuse_slips
from framebank.jobs.server.responses import STATIC, for_visitors, refusal
from framebank.jobs.server.search_routes import page_routes, search_routes
from framebank.jobs.server.served import ServedVideos, UnknownVideo
from framebank.jobs.server.service import ServerBusy, Service
from framebank.jobs.server.store_routes import store_routes
from framebank.jobs.server.transcript_routes import transcript_routes
from framebank.options.definition import takes
from framebank.options.searching import AppOptions, ServeOptions
from framebank.pipeline.filters.conditions import parse_where
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.spelling import option

log = logging.getLogger("framebank")

_MAX_CONNECTIONS = 1024
_PROBLEMS_IN_MESSAGE = 5
_STATUSES = {UnknownVideo: 404, VideoReplaced: 410}


class _RequestTimer:
    """Middleware that records how many seconds each response takes to begin."""

    def __init__(self, app: ASGIApp, histogram: prometheus.Histogram) -> None:
        self._app, self._histogram = app, histogram

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_seconds = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Label by route, since the number of distinct paths has no bound.
                route = getattr(scope.get("route"), "path", "other")
                self._histogram.labels(route, message["status"]).observe(time.perf_counter() - start_seconds)
            await send(message)

        await self._app(scope, receive, timed)


@takes(AppOptions)
def create_app(options: AppOptions) -> FastAPI:
    """Return the server as an ASGI app, with its models and indexes loaded.

    Without a token, it answers only requests whose Host header names the loopback. With `ray`, the indexes are
    held on that cluster until the app's lifespan ends.
    """
    store = options.store
    if options.token is not None and not re.fullmatch(r"[A-Za-z0-9._~-]{16,}", options.token):
        raise UsageError("a token is at least 16 letters, digits, or . _ ~ -; `openssl rand -hex 16` makes one")
    metrics = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=metrics)
    request_seconds = prometheus.Histogram(
        "framebank_request_seconds", "Until the answer.", ["route", "status"], registry=metrics
    )
    batch_sizes = prometheus.Histogram(
        "framebank_batch_size", "Queries at once.", buckets=(1, 2, 4, 8, 16, 32), registry=metrics
    )
    video_counts = prometheus.Gauge("framebank_videos", "Searchable videos.", ["feature"], registry=metrics)
    opened, tests = Store(store), parse_where(options.where).texts
    listed_ids = None if options.ids is None else frozenset(read_ids(options.ids, opened) or ())
    selected_ids(opened, listed_ids, tests)  # it refuses tests that no video passes
    with ExitStack() as stack:
        cluster = stack.enter_context(joined_cluster(options.ray)) if options.ray else None
        service = Service(store, listed(options.head), listed_ids, tests, batch_sizes.observe, cluster)
        stack.callback(service.close)
        running = stack.pop_all()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with running:
            yield

    app = FastAPIOffline(title="framebank", version=framebank.__version__, redoc_url=None, lifespan=lifespan)
    app.state.upload_slots = asyncio.Semaphore(UPLOADS_AT_ONCE)
    media = Media(ServedVideos(opened, listed_ids, tests, opened.refresh))
    routers = search_routes(service), page_routes(service), store_routes(service, store)
    for router in (*routers, media_routes(media), transcript_routes(media)):
        app.include_router(router, dependencies=[Depends(refuse_slips)])
    app.mount("/static", StaticFiles(directory=STATIC))
    app.add_middleware(Guard, token=options.token)
    app.add_middleware(_RequestTimer, histogram=request_seconds)

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return FileResponse(STATIC / "index.html")

    @app.get("/health", tags=["server"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics", tags=["server"], response_class=Response)
    async def prometheus_metrics() -> Response:
        counting = service.call(lambda: {each.name: len(each) for each in service.library.store.content_features})
        counts = await asyncio.wrap_future(counting)
        video_counts.clear()
        for name, count in counts.items():
            video_counts.labels(name).set(count)
        return Response(prometheus.generate_latest(metrics), media_type=prometheus.CONTENT_TYPE_LATEST)

    _add_refusals(app, str(opened.path))
    return app


def _add_refusals(app: FastAPI, store: str) -> None:
    """Have every error answered with a `refusal`."""

    @app.exception_handler(FramebankError)
    async def refused(request: Request, error: FramebankError) -> Response:
        message = for_visitors(str(error), store)
        if isinstance(error, ServerBusy | SubindexUnavailable):
            return refusal(request, 503, message, {"retry-after": "1"})
        return refusal(request, _STATUSES.get(type(error), 400), message)

    @app.exception_handler(HTTPException)
    async def not_served(request: Request, error: HTTPException) -> Response:
        return refusal(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        # FastAPI reports a parameter's problem once for each dependency that takes it.
        problems = list(dict.fromkeys(f"{_parameter_at(each['loc'])}: {each['msg']}" for each in error.errors()))
        return refusal(request, 422, "; ".join(problems[:_PROBLEMS_IN_MESSAGE]))


def _parameter_at(location: tuple[str | int, ...]) -> str:
    """Return the last name in pydantic's location of an error, which can end with a position in a list."""
    return next((step for step in reversed(location) if isinstance(step, str)), "the body")


@takes(ServeOptions)
def serve(options: ServeOptions) -> None:
    """Serve the page and the API until interrupted. Any `host` but loopback needs a `token`; port 0 is any free one."""
    host, port = options.host, options.port
    if options.token is None and not is_loopback(host):
        raise UsageError(f"{option('host', host)} lets other machines in, so it needs a token: set FRAMEBANK_TOKEN")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise FramebankError(f"cannot listen on {host}, port {port}: {error}") from error
    with listener:
        # Accepted connections inherit it. Otherwise a small answer waits 40 ms for the headers' acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = create_app(**options.keywords(AppOptions))
        # No access log: it would hold the token, and what people search for.
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, limit_concurrency=_MAX_CONNECTIONS, ws="none"
        )
        config.timeout_graceful_shutdown = 5
        url_host = f"[{host}]" if ":" in host else host
        address = f"http://{url_host}:{listener.getsockname()[1]}/"
        if not (STATIC / "hls.js").exists():
            cause = "hls.js could not be fetched from npm when framebank was installed"
            log.warning("%s, so Firefox will not play videos that need converting. Install it again", cause)
        log.info("serving %s at %s%s", options.store, address, "?token=TOKEN" if options.token else "")
        uvicorn.Server(config).run([listener])
