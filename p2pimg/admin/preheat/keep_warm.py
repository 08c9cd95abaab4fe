"""--keep-warm: holds tags on this node, and follows them as they move.

Each node looks after itself, so new nodes need nobody's help. The registry still sees one check of a tag per
--tag-ttl, and one pull of what it then names.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Mapping, Sequence

from p2pimg.admin.messages import Selection
from p2pimg.admin.preheat.plans import Plan, make_plan
from p2pimg.admin.preheat.preheater import matches
from p2pimg.admin.preheat.warmer import Warmer
from p2pimg.oci.errors import Error
from p2pimg.oci.login import ANONYMOUS
from p2pimg.oci.reference import Reference
from p2pimg.pull.puller import Puller

log = logging.getLogger(__name__)

PIN = "keep-warm"
_UNPACK_AGAIN = 900.0  # kubelet removes images that no pod uses
_MAX_PAUSE = 300.0


class KeepWarm:
    def __init__(
        self,
        puller: Puller,
        warmer: Warmer,
        wishes: Sequence[tuple[Reference, Mapping[str, str]]],
        unpack: bool,
    ) -> None:
        self._puller, self._warmer = puller, warmer
        self._followers: list[asyncio.Task[None]] | None = None
        self.configure(wishes, unpack)

    def configure(self, wishes: Sequence[tuple[Reference, Mapping[str, str]]], unpack: bool) -> None:
        mine = (image for image, labels in wishes if matches(self._puller.node, Selection(dict(labels))))
        self._images, self._unpack = list(dict.fromkeys(mine)), unpack
        if self._followers is not None:
            self._restart()

    async def run(self) -> None:
        await self._puller.parts.coordinators.settled.wait()
        self._restart()

    def _restart(self) -> None:
        parts = self._puller.parts
        for follower in self._followers or ():
            follower.cancel()
        wanted = {f"{PIN}:{image}" for image in self._images}
        for name in parts.cache.pins():
            if name.startswith(f"{PIN}:") and name not in wanted:
                parts.cache.unpin(name)
        self._followers = [parts.tasks.spawn(self._follow(image)) for image in self._images]

    async def _follow(self, image: Reference) -> None:
        interval = max(1, self._puller.parts.policy.tag_ttl)
        plan: Plan | None = None
        unpacked, pause = -math.inf, 1.0
        while True:
            try:
                earlier, plan = plan, await self._hold(image, plan)
                unpacked = unpacked if plan is earlier else -math.inf
                if self._unpack and time.monotonic() - unpacked > _UNPACK_AGAIN:
                    await self._warmer.unpack(plan, ANONYMOUS)
                    unpacked = time.monotonic()
                pause, wait = 1.0, interval
            except Error as error:
                log.warning("can't keep an image warm", extra={"image": str(image), "error": str(error)})
                pause = wait = min(2 * pause, _MAX_PAUSE)
            await asyncio.sleep(wait * random.uniform(1, 1.2))

    async def _hold(self, image: Reference, last: Plan | None) -> Plan:
        """Gives `last` itself if the tag has not moved. The old image stays pinned until the new is whole."""
        puller, cache = self._puller, self._puller.parts.cache
        access = await puller.access(image.repository, ANONYMOUS)
        found, access = await puller.manifests.resolve(access, image.target)
        whole = last and all(map(cache.finished, last.digests)) and f"{PIN}:{image}" in cache.pins()
        if last and whole and last.manifests[0][0] == found.digest:
            return last
        top = await puller.manifests.get(access, image.target)
        plan = await make_plan(puller, access, image, top, puller.node.platform)
        await self._warmer.hold(plan, access, PIN)
        log.info("keeping an image warm", extra={"image": str(image), "digest": top.digest})
        return plan
