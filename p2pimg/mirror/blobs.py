"""Blob responses, shaped by what containerd does when one goes wrong.

It recovers from an error status, and from a clean close if its ranged retry is refused: both send it to the
registry. It does not recover from a reset, a hang or a wrong byte.
"""

import asyncio
import logging
import time
from contextlib import aclosing

from aiohttp import web

from p2pimg.mirror.ranges import parse_range
from p2pimg.mirror.sending import CLIENT_SILENCE, send_extent
from p2pimg.mirror.unpacking import ConfigHolder
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Error, Unavailable
from p2pimg.oci.manifest import Descriptor
from p2pimg.pull.puller import Access, Extent, Puller

log = logging.getLogger(__name__)

HEADERS_AFTER = 0.5  # a quick failure still gets a proper status
REFUSE_RETRIES_FOR = 15.0
_HEADERS_AFTER_A_CUT = 25.0
_MAX_CUT = 4096


class BlobResponder:
    def __init__(self, puller: Puller, holder: ConfigHolder | None = None) -> None:
        self._holder = holder
        self._puller, self._traffic = puller, puller.parts.traffic
        self._cut: dict[Digest, float] = {}

    async def respond(self, request: web.Request, access: Access, digest: Digest) -> web.StreamResponse:
        reading, header = request.method == "GET", request.headers.get("Range")
        was_cut = time.monotonic() < self._cut.get(digest, 0) and not self._puller.parts.cache.finished(
            digest
        )
        if reading and header and was_cut:
            raise Unavailable(f"{digest} could not be completed a moment ago: resume it from the registry")
        if self._holder and reading:
            self._holder.asked_for(request.headers.get("User-Agent", ""), access.repository, digest)
        blob, granted = await self._puller.find_blob(access, digest, to_read=reading)
        try:
            return await self._respond(request, granted, blob, was_cut=was_cut, client=access)
        except Unavailable:
            # No header has gone out. If the size was to blame, the client need not notice.
            corrected, granted = await self._puller.find_blob(access, digest, to_read=False)
            if corrected.size == blob.size:
                raise
            return await self._respond(request, granted, corrected, was_cut=was_cut, client=access)

    async def _respond(
        self, request: web.Request, access: Access, blob: Descriptor, *, was_cut: bool, client: Access
    ) -> web.StreamResponse:
        digest, reading, header = blob.digest, request.method == "GET", request.headers.get("Range")
        etag = f'"{digest}"'
        part = parse_range(header, blob.size) if request.headers.get("If-Range", etag) == etag else None
        wanted = part or range(blob.size)
        response = web.StreamResponse(
            status=206 if part else 200,
            headers={
                "Content-Type": "application/octet-stream",
                "Content-Length": str(len(wanted)),
                "Docker-Content-Digest": str(digest),
                "ETag": etag,
                "Accept-Ranges": "bytes",
                **({"Content-Range": f"bytes {part.start}-{part.stop - 1}/{blob.size}"} if part else {}),
            },
        )
        if not reading or not wanted:
            return response
        body = self._puller.read_blob(access, blob, wanted.start, wanted.stop)
        if self._holder and len(wanted) == blob.size:
            body = self._holder.paced(request.headers.get("User-Agent", ""), client, blob, body)
        async with aclosing(body) as portions:
            first = asyncio.ensure_future(anext(portions))
            try:
                await asyncio.wait([first], timeout=_HEADERS_AFTER_A_CUT if was_cut else HEADERS_AFTER)
                if first.done():
                    first.result()
                elif was_cut:  # containerd fails a pull after a few closes without progress
                    raise Unavailable(f"{digest} can't be had at the moment")
                try:
                    await response.prepare(request)
                    await self._send(request, response, await first)
                    async for portion in portions:
                        await self._send(request, response, portion)
                except OSError:
                    _close(request, response)  # the client's doing
                except Exception as error:
                    self._cut_short(digest, error)
                    _close(request, response)
            finally:
                first.cancel()
                await asyncio.gather(first, return_exceptions=True)
        return response

    async def _send(
        self, request: web.Request, response: web.StreamResponse, portion: Extent | bytes
    ) -> None:
        # Counted first: a client that hangs up at the last byte cancels what would follow.
        self._traffic.sent["client"] += portion.length if isinstance(portion, Extent) else len(portion)
        if isinstance(portion, Extent):
            await send_extent(request.transport, portion)
        else:
            async with asyncio.timeout(CLIENT_SILENCE):
                await response.write(portion)

    def _cut_short(self, digest: Digest, error: Exception) -> None:
        details = {"digest": digest, "error": str(error)}
        log.warning(
            "closing a response early", extra=details, exc_info=None if isinstance(error, Error) else error
        )
        self._traffic.events["cut_short"] += 1
        self._cut.pop(digest, None)
        self._cut[digest] = time.monotonic() + REFUSE_RETRIES_FOR
        if len(self._cut) > _MAX_CUT:
            del self._cut[next(iter(self._cut))]


def _close(request: web.Request, response: web.StreamResponse) -> None:
    response.force_close()
    if request.transport:
        request.transport.close()
