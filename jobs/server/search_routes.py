"""The routes that answer queries."""

import asyncio
import functools
import math
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from framebank.errors import UsageError
from framebank.index.moments.query import DEFAULT_TOP
from framebank.index.scoring.hits import Hit, Passage
from framebank.index.scoring.vectors import unit_length
from framebank.index.search import spaces
from framebank.jobs.hits.hit_formats import formatted
from framebank.jobs.hits.plots import scores_over_time
from framebank.jobs.server import cards
from framebank.jobs.server.marked_lines import MarkedLine, marked_lines
from framebank.jobs.server.parameters import (
    IMAGE_BODY,
    MAX_TOP,
    Id,
    Kind,
    PageParameters,
    QueryParameters,
    RankingParameters,
    ShortText,
    Text,
    Then,
    Top,
    Within,
    read_body,
    require_visitor,
    uploaded_image,
)
from framebank.jobs.server.responses import json_from_service, json_numbers, json_response
from framebank.jobs.server.service import Service
from framebank.jobs.server.word_places import WordPlaces
from framebank.options.searching import SearchOptions

MAX_VIDEOS_FOR_MOMENTS = 24
MAX_TEXTS_TO_EMBED = 64
_DOWNLOADS = {"csv": ("text/csv", "results.csv"), "trec": ("text/plain", "run.txt"), "xml": ("text/xml", "run.xml")}
# Without it, Excel reads UTF-8 in the machine's own code page.
_BYTE_ORDER_MARK = "\ufeff"


class MatchedPassage(pydantic.BaseModel):
    """What is said or written at a hit. `marks` are where in `text` the matched words are, in code points."""

    kind: Kind
    start: float
    end: float
    text: str
    marks: tuple[tuple[int, int], ...] = ()


class _JsonHit(pydantic.BaseModel):
    video: str
    score: float
    start: float | None
    end: float | None
    shot: str | None = None
    shots: tuple[str, ...] | None = None
    text: str | None = None
    passages: list[MatchedPassage] | None = None
    metadata: dict[str, str] | None = None

    def as_found(self) -> Hit:
        start, end = (math.nan if seconds is None else seconds for seconds in (self.start, self.end))
        name, is_shot = self.shot or self.video, bool(self.shot)
        passages = tuple(Passage(**dict(passage)) for passage in self.passages or ()) or None
        return Hit(self.score, name, self.video, start, end, is_shot, self.metadata, self.shots, passages)


# Clients that are generated from the OpenAPI schema know a hit's JSON by this name.
_HIT_SCHEMA: Any = pydantic.create_model("Hit", __base__=_JsonHit)
_HITS = pydantic.TypeAdapter(Annotated[list[_JsonHit], pydantic.Field(max_length=MAX_TOP)])
_HITS_BODY = {
    "requestBody": {
        "content": {"application/json": {"schema": {"type": "array", "items": {"$ref": "#/components/schemas/Hit"}}}}
    }
}


def search_routes(service: Service) -> APIRouter:
    """Return the routes that answer as the commands do. Where one takes a POST, the query is the image in the body."""
    router = APIRouter(prefix="/api", tags=["search"])

    @router.post("/search", response_model=list[_HIT_SCHEMA], openapi_extra=IMAGE_BODY)
    @router.get("/search", response_model=list[_HIT_SCHEMA])
    async def search(
        query: QueryParameters,
        choice: RankingParameters,
        top: Top = SearchOptions.top,
        format: Literal["json", "csv", "trec", "xml"] = "json",
    ) -> Response:
        """The best videos or shots for a text, a stored video or an image, or for what is said or written."""
        hits = await asyncio.wrap_future(service.search(choice, query, top))
        if format == "json":
            return JSONResponse([hit.to_json() for hit in hits])
        return _download(hits, format)

    @router.get("/locate", response_model=list[_HIT_SCHEMA])
    async def locate(
        choice: RankingParameters,
        q: Text = None,
        video: str | None = None,
        then: Then = (),
        within: Within = None,
        top: Top = DEFAULT_TOP,
        min_score: float | None = None,
    ) -> Response:
        """The best moments of one video, or of the whole store."""
        query = cards.PageQuery(q or (None if choice.asked else q), choice, then, within).for_locating(top, min_score)
        return await json_from_service(
            service, lambda: [hit.to_json() for hit in service.located(choice, query, video)]
        )

    async def embedded(queries: list[spaces.Query], model: str | None) -> Response:
        def work() -> dict[str, Any]:
            space = service.library.feature_space(service.feature_name(model))
            return {"feature": space.name, "vectors": unit_length(space.encode(queries).vectors).tolist()}

        return await json_from_service(service, work)

    @router.get("/embed")
    async def embed(
        q: Annotated[list[ShortText], Query(max_length=MAX_TEXTS_TO_EMBED, description="A text; repeat it.")],
        model: str | None = None,
    ) -> Response:
        """A vector of length 1 for each text, which can be compared with the feature's rows."""
        return await embedded(list(q), model)

    @router.post("/embed", openapi_extra=IMAGE_BODY)
    async def embed_image(request: Request, model: str | None = None) -> Response:
        """The same for an image."""
        async with request.app.state.upload_slots:
            return await embedded([await uploaded_image(request)], model)

    return router


def page_routes(service: Service) -> APIRouter:
    """Return the routes that give what the page shows. Where one takes a POST, the query is the image in the body."""
    router = APIRouter(prefix="/api", tags=["page"])

    @router.post("/results", openapi_extra=IMAGE_BODY)
    @router.get("/results")
    async def results(asked: PageParameters, show: Literal["videos", "moments"] = "videos", top: Top = 24) -> Response:
        """The hits of `search` or `locate`, with their files' versions and the times to show and play."""
        return await json_response(await asyncio.wrap_future(cards.results(service, asked, show == "moments", top)))

    @router.post("/moments", openapi_extra=IMAGE_BODY)
    @router.get("/moments")
    async def moments(
        request: Request,
        asked: PageParameters,
        video: Annotated[list[ShortText], Query(max_length=MAX_VIDEOS_FOR_MOMENTS, description="An id; repeat it.")],
    ) -> Response:
        """All matching moments of each video, in the order of time."""
        finder, waiting, answers = cards.MomentFinder(service, asked), video, []
        # A turn for every few videos, so that other visitors' searches need not wait for all of them.
        while waiting:
            await require_visitor(request)
            answers += await asyncio.wrap_future(service.call(functools.partial(finder.find, waiting)))
            waiting = video[len(answers) :]
        return await json_response([answer for answer in answers if answer])

    @router.post("/timeline", openapi_extra=IMAGE_BODY)
    @router.get("/timeline")
    async def timeline(video: Id, query: QueryParameters, choice: RankingParameters) -> Response:
        """The `start`, `end` and `score` of each row of one video."""

        if query is None:
            raise UsageError("words give no row a score; give a text, a stored id or an image too")

        def work() -> dict[str, list[float | None]]:
            space = cards.timeline_space(service, query, choice, video)
            columns = scores_over_time(space, service.embedded(space, [query]), video)
            return dict(zip(("start", "end", "score"), map(json_numbers, columns), strict=True))

        return await json_from_service(service, work)

    @router.get("/marks", response_model=list[MarkedLine])
    async def marks(video: Id, choice: RankingParameters, q: Text = None) -> Response:
        """The lines of a video's transcript that hold the words of `said` and `written`, or else of `q`."""

        def work() -> list[dict[str, Any]]:
            passages = WordPlaces(service, q, choice, [service.served.check(video)]).passages()
            transcripts = service.served.transcripts(video, list({passage.kind for passage in passages}))
            return [dict(line) for line in marked_lines(transcripts, passages)]

        return await json_from_service(service, work)

    @router.post("/download", response_class=Response, openapi_extra=_HITS_BODY)
    async def download(request: Request, format: Literal["csv", "trec", "xml"]) -> Response:
        """The hits in the body, as a file. Nothing is searched again."""
        try:
            async with request.app.state.upload_slots:
                hits = _HITS.validate_json(await read_body(request, "a list of hits"))
        except pydantic.ValidationError as error:
            raise RequestValidationError(error.errors()) from error
        return _download([hit.as_found() for hit in hits], format, _BYTE_ORDER_MARK if format == "csv" else "")

    return router


def _with_falling_scores(hits: list[Hit]) -> list[Hit]:
    """Lower each score that is not below the one before it by the least step, so that a run keeps the hits' order.

    trec_eval ignores a run's ranks. It sorts by the score in single precision, and then by the id as it is written.
    """
    lowered, ceiling = [], np.float32(np.inf)
    for hit in hits:
        lowered.append(hit if np.float32(hit.score) <= ceiling else hit._replace(score=float(ceiling)))
        ceiling = np.nextafter(np.float32(lowered[-1].score), np.float32(-np.inf))
    return lowered


def _download(hits: list[Hit], format: str, prefix: str = "") -> Response:
    """Return the hits as a file, in their order."""
    media_type, file_name = _DOWNLOADS[format]
    text = prefix + formatted(hits if format == "csv" else _with_falling_scores(hits), format)
    return Response(text, headers={"content-disposition": f"attachment; filename={file_name}"}, media_type=media_type)
