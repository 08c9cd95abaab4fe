"""Serves `status` and the status page. However many are watching, the cluster is asked once per interval."""

import asyncio
import time
from importlib import resources

import msgspec
from aiohttp import web

from p2pimg.admin.api import Admin, respond
from p2pimg.admin.fanout import Fanout
from p2pimg.admin.messages import Trouble
from p2pimg.admin.status import summary
from p2pimg.admin.status.observer import BlobsOf, Cells, Observation, Observe, Observer
from p2pimg.admin.status.reports import ChunkMap, GetStatus, GetView, Status, View
from p2pimg.oci.errors import Unavailable
from p2pimg.transfer.tasks import Tasks

_FILES = {
    "/": ("index.html", "text/html"),
    "/page/page.css": ("page.css", "text/css"),
    "/page/page.js": ("page.js", "text/javascript"),
    "/page/charts.js": ("charts.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_PATIENCE = 5.0
_ASKED_FOR_BLOBS = 8
_MAX_VIEWS = 16


class Overview:
    def __init__(self, admin: Admin, fanout: Fanout, observer: Observer, tasks: Tasks) -> None:
        self._admin, self._fanout, self._observer, self._tasks = admin, fanout, observer, tasks
        self._views: dict[str, tuple[asyncio.Task[View], float]] = {}  # with when each goes stale
        self._interval = 1.0
        admin.add(GetStatus, self._status)
        admin.add(GetView, self._view, viewable=True)

    def add_routes(self, app: web.Application) -> None:
        for path in _FILES:
            app.router.add_get(path, self._file)
        app.router.add_get("/page/node.json", self._own_view)

    async def _file(self, request: web.Request) -> web.Response:
        name, kind = _FILES[request.path]
        body = await asyncio.to_thread((resources.files(__package__) / "page" / name).read_bytes)
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

    async def _own_view(self, request: web.Request) -> web.Response:
        """For anyone who can reach the port: no more than /metrics tells."""
        own = self._observer.observe(Observe(history=True))
        own.node = msgspec.structs.replace(own.node, transfers=[], labels={}, zone="", address="")
        status = summary.status_of(own.node.name, [own], [])
        status.cluster = False
        return respond(View(status, summary.history_of([own]), None, 1))

    async def _status(self, call: GetStatus) -> Status:
        status, _ = await self._survey(Observe())
        status.page = f"/#{self._admin.view_token()}"
        return status

    async def _view(self, call: GetView) -> View:
        now = time.monotonic()
        self._views = {
            k: (task, end) for k, (task, end) in self._views.items() if now < end or not task.done()
        }
        if call.repository not in self._views:
            if len(self._views) >= _MAX_VIEWS:
                raise Unavailable(f"more than {_MAX_VIEWS} different maps are being watched")
            self._views[call.repository] = (
                self._tasks.spawn(self._make_view(call)),
                now + self._interval * 0.9,
            )
        return await asyncio.shield(self._views[call.repository][0])

    async def _survey(self, call: Observe) -> tuple[Status, list[Observation]]:
        listed = await self._fanout.listed()
        gathered = await self._fanout.gather(call, list(listed), _PATIENCE)
        live = {seen.node.address: seen for seen in gathered.answers.values()}
        unreachable = [
            Trouble(node.name if node else "", address, reason)
            for address, reason in (gathered.silent | gathered.refusals).items()
            if ((node := listed.get(address)) or address in gathered.refusals) and address not in live
        ]
        self._interval = max(1, len(live) / 250)
        observations, me = list(live.values()), self._fanout.me().name
        return await asyncio.to_thread(summary.status_of, me, observations, unreachable), observations

    async def _make_view(self, call: GetView) -> View:
        status, observations = await self._survey(Observe(history=True))
        history = await asyncio.to_thread(summary.history_of, observations)
        names = [rollout.repository for rollout in status.rollouts]
        chosen = call.repository if call.repository in names else next(iter(names), "")
        chunk_map = await self._map(status, chosen) if chosen else None
        del status.nodes[summary.MAX_ROWS :]
        return View(status, history, chunk_map, self._interval)

    async def _map(self, status: Status, repository: str) -> ChunkMap:
        parts = (await asyncio.to_thread(summary.parts_in, status.nodes))[repository]
        widest = [node.address for node, _ in sorted(parts, key=lambda p: -p[1].size)[:_ASKED_FOR_BLOBS]]
        lists = (await self._fanout.gather(BlobsOf(repository), widest, _PATIENCE)).answers
        columns = summary.columns_of({digest: size for blobs in lists.values() for digest, size in blobs})
        bands = summary.bands_of(parts)
        asked = [address for _, _, addresses in bands for address in addresses]
        cells = (await self._fanout.gather(Cells(columns), asked, _PATIENCE)).answers
        return ChunkMap(repository, columns, await asyncio.to_thread(summary.rows_of, bands, cells))
