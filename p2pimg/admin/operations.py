"""Puts together what operators can ask of a daemon."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path

from aiohttp import web

from p2pimg.admin import messages
from p2pimg.admin.api import Admin
from p2pimg.admin.away.orders import Orders
from p2pimg.admin.cache.housekeeping import Housekeeping
from p2pimg.admin.cache.inventory import Inventory
from p2pimg.admin.conditions import Conditions
from p2pimg.admin.evict.command import Evictions
from p2pimg.admin.evict.messages import Evict, ListEvictions, Readmit
from p2pimg.admin.evict.node import Evictor
from p2pimg.admin.fanout import Fanout
from p2pimg.admin.preheat.catch_up import CatchUp
from p2pimg.admin.preheat.keep_warm import KeepWarm
from p2pimg.admin.preheat.messages import CheckReady, IssueViewToken
from p2pimg.admin.preheat.planner import ModelSource
from p2pimg.admin.preheat.preheater import Preheater
from p2pimg.admin.preheat.readiness import ReadinessCheck
from p2pimg.admin.preheat.warmer import Warmer
from p2pimg.admin.pulls.history import History
from p2pimg.admin.pulls.messages import ListPulls
from p2pimg.admin.status.observer import Observer
from p2pimg.admin.status.overview import Overview
from p2pimg.cluster.budgets import Budgets
from p2pimg.oci.reference import Reference
from p2pimg.pull.puller import Puller
from p2pimg.runtime.pulling.unpack import Unpacker


class Operations:
    def __init__(
        self,
        puller: Puller,
        budgets: Budgets,
        unpacker: Unpacker,
        *,
        secret_folder: Path | None,
        keep_warm: Sequence[tuple[Reference, Mapping[str, str]]],
        keep_warm_unpack: bool,
        models: ModelSource | None = None,
    ) -> None:
        parts = puller.parts
        self.admin = admin = Admin(lambda: parts.network.keys, secret_folder)
        self.fanout = fanout = Fanout(parts.coordinators, puller.node)
        self.orders = orders = Orders(puller, fanout)
        warmer, housekeeping = (
            Warmer(puller, unpacker, models),
            Housekeeping(puller.facts, fanout, orders),
        )
        self._inventory = Inventory(puller)
        self.conditions = Conditions()
        self.keep_warm = KeepWarm(puller, warmer, keep_warm, keep_warm_unpack, self.conditions)
        self._observer = Observer(puller, budgets, self.conditions)
        self._overview = Overview(admin, fanout, self._observer, parts.tasks)
        preheater = Preheater(puller, fanout, warmer, CatchUp(puller, orders, warmer))
        admin.add_stream(messages.Preheat, preheater.preheat)
        admin.add(CheckReady, ReadinessCheck(puller, fanout, warmer, self.keep_warm).check, viewable=True)
        admin.add(IssueViewToken, self._issue_view_token)
        admin.add(messages.ListCache, housekeeping.list_cache)
        admin.add(messages.Remove, housekeeping.remove)
        admin.add(messages.Unpin, housekeeping.unpin)
        admin.add(messages.Purge, housekeeping.purge)
        evictions = Evictions(puller, fanout, orders, Evictor(puller, orders, unpacker), housekeeping)
        admin.add(Evict, evictions.evict)
        admin.add(Readmit, evictions.readmit)
        admin.add(ListEvictions, evictions.list_evictions)
        admin.add(ListPulls, History(puller, fanout).list_pulls, viewable=True)

    def add_routes(self, app: web.Application) -> None:
        self.admin.add_routes(app)
        self._overview.add_routes(app)

    def add_wait_route(self, app: web.Application) -> None:
        """For pipelines, which can't reach --listen."""
        self.admin.add_route_of(CheckReady, app)

    async def _issue_view_token(self, call: IssueViewToken) -> str:
        return self.admin.view_token(call.seconds)

    async def run(self) -> None:
        await asyncio.gather(
            self.keep_warm.run(), self._observer.run(), self.orders.run(), self.fanout.absences.run()
        )
