"""The routes that give thumbnails and playable video."""

import asyncio
import tempfile
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from framebank.jobs.hits.clips import clip_name
from framebank.jobs.server.media import CheckedFile, Media
from framebank.jobs.server.parameters import Id, Seconds, require_visitor
from framebank.pipeline.sources.kinds import source_at

MAX_CLIP_SECONDS = 600
_DEFAULT_CLIP_SECONDS = 20
_DECODES_AT_ONCE = 4
_SEGMENTS_AT_ONCE = 4
_IDLE_CONVERSION_SECONDS = 60
# An address with a version names one content for good, so a browser may keep its answer.
_KEEP = {"cache-control": "private, max-age=600"}

Version = Annotated[str | None, Query(description="The content that is meant, as `/api/results` gives it.")]


def media_routes(media: Media) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["media"])
    decode_slots, segment_slots = asyncio.Semaphore(_DECODES_AT_ONCE), asyncio.Semaphore(_SEGMENTS_AT_ONCE)

    def checked_file(video: Id, version: Version = None) -> CheckedFile:
        return media.file_of(video, version)

    File = Annotated[CheckedFile, Depends(checked_file)]

    @router.get("/thumbnail", response_class=Response)
    async def thumbnail(request: Request, file: File, version: Version = None, time: Seconds = 0) -> Response:
        """The frame on screen at a time, as JPEG. A sound file has a drawing of a wave."""
        async with decode_slots:
            await require_visitor(request)
            jpeg = await run_in_threadpool(media.thumbnail, file, time)
        return Response(jpeg, 200, _KEEP if version else None, "image/jpeg")

    @router.get("/playback")
    async def playback(file: File) -> dict[str, Any]:
        """A video's duration and version, if it has a `picture`, and if `/api/video` is worth a browser's try."""
        async with segment_slots:
            found = await run_in_threadpool(media.playback, file)
        facts = {"direct": found.media_type is not None, "picture": found.has_picture}
        return {"duration": found.duration, "version": file.version} | facts

    @router.get("/video", response_class=Response)
    def video(file: File) -> Response:
        """The file itself, with range requests."""
        path = source_at(file.path).native_path()
        if path is None:
            raise HTTPException(404, "this video can be played only through /api/stream.m3u8 or /api/clip")
        return FileResponse(path, media_type=media.playback(file).media_type or "application/octet-stream")

    @router.get("/stream.m3u8", response_class=Response)
    async def stream(file: File) -> Response:
        """The video as an HLS playlist. Each piece is converted when it is asked for."""
        address = f"piece.ts?{urlencode({'video': file.video, 'version': file.version})}"
        async with segment_slots:
            text = await run_in_threadpool(lambda: media.playback(file).playlist(f"{address}&number={{}}".format))
        return Response(text, media_type="application/vnd.apple.mpegurl")

    @router.get("/piece.ts", response_class=Response)
    async def piece(request: Request, file: File, number: Annotated[int, Query(ge=0)]) -> Response:
        """One piece of that playlist."""
        async with segment_slots:
            await require_visitor(request)
            data = await run_in_threadpool(media.segment, file, number)
        asyncio.get_running_loop().call_later(_IDLE_CONVERSION_SECONDS, media.end_conversion, file, number + 1)
        return Response(data, media_type="video/mp2t")

    @router.get("/clip", response_class=Response)
    def clip(file: File, start: Seconds = 0, end: Annotated[float | None, Query()] = None) -> Response:
        """An MP4 from `start` to `end`, or else of 20 seconds."""
        end = start + _DEFAULT_CLIP_SECONDS if end is None else end
        if not 0 <= end - start <= MAX_CLIP_SECONDS:
            limit = f"a clip lasts from 0 to {MAX_CLIP_SECONDS} s, not {end - start:.0f}"
            raise HTTPException(422, f"{limit}; the `clips` option of `framebank locate` cuts longer ones")
        folder = tempfile.TemporaryDirectory(prefix="framebank-")
        path = Path(folder.name, "clip.mp4")
        media.write_clip(file, start, end, path)
        name, cleanup = clip_name(file.video, start, end), BackgroundTask(folder.cleanup)
        return FileResponse(path, media_type="video/mp4", filename=name, background=cleanup)

    return router
