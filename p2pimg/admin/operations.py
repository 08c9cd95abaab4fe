"""Puts together what operators can ask of a daemon."""

from pathlib import Path

from aiohttp import web

from p2pimg.admin.api import Admin
from p2pimg.admin.fanout import Fanout
from p2pimg.pull.puller import Puller


class Operations:
    def __init__(self, puller: Puller, secret_folder: Path | None) -> None:
        parts = puller.parts
        self.admin = Admin(lambda: parts.network.keys, secret_folder)
        self.fanout = Fanout(parts.coordinators, puller.node)

    def add_routes(self, app: web.Application) -> None:
        self.admin.add_routes(app)
