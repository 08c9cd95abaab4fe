"""`cache` and `purge`: asks this node or all of them, and adds up their answers."""

from typing import TypeVar

from p2pimg.admin.cache.inventory import ListHere, PurgeHere, RemoveHere, UnpinHere
from p2pimg.admin.fanout import Fanout
from p2pimg.admin.messages import (
    CachedImage,
    Change,
    Changes,
    Holdings,
    ListCache,
    Purge,
    Remove,
    Trouble,
    Unpin,
)
from p2pimg.admin.preheat.plans import key_of, parse_images
from p2pimg.cluster.facts import Fact
from p2pimg.cluster.wire import Call
from p2pimg.pull.knowledge import Knowledge

R = TypeVar("R")

_PATIENCE = 45.0


class Housekeeping:
    def __init__(self, knowledge: Knowledge, fanout: Fanout) -> None:
        self._knowledge, self._fanout = knowledge, fanout

    async def list_cache(self, call: ListCache) -> Holdings:
        parse_images(call.images)
        shelves, failed, silent = await self._ask(ListHere(call.images), call.cluster)
        rows: dict[tuple[str, str], CachedImage] = {}
        for image in (image for shelf in shelves for image in shelf.images):
            row = rows.setdefault(
                (image.image, image.digest), CachedImage(image.image, image.digest, 0, 0, nodes=0)
            )
            row.size, row.held = max(row.size, image.size), max(row.held, image.held)
            row.pins = sorted({*row.pins, *image.pins})
            row.nodes += image.held == image.size
            row.partial_nodes += image.held != image.size
        used, limit = sum(shelf.used for shelf in shelves), sum(shelf.limit for shelf in shelves)
        return Holdings([rows[key] for key in sorted(rows)], len(shelves), used, limit, failed, silent)

    async def unpin(self, call: Unpin) -> Changes:
        return await self._change(UnpinHere(call.images), call.cluster)

    async def remove(self, call: Remove) -> Changes:
        """An import is withdrawn from the whole cluster, or its name would lead to nothing."""
        imports = []
        for image in parse_images(call.images):
            if (fact := await self._knowledge.peek(key_of(image))) and fact.lasting and fact.value:
                imports.append(str(image))
        changes = await self._change(RemoveHere(call.images), call.cluster)
        if imports:
            changes.failed += (await self.purge(Purge(imports))).failed
        for change in changes.images:
            change.imported = change.image in imports
        return changes

    async def purge(self, call: Purge) -> Changes:
        """The coordinators' copy goes for those who ask later, and each node's own for its own clients."""
        changes = await self._change(PurgeHere(call.images), cluster=True)
        for image in parse_images(call.images):
            await self._knowledge.publish(Fact(key_of(image), b""))
        return changes

    async def _change(self, call: RemoveHere | UnpinHere | PurgeHere, cluster: bool) -> Changes:
        totals = {str(image): Change(str(image)) for image in parse_images(call.images)}
        answers, failed, silent = await self._ask(call, cluster)
        for change in (change for answer in answers for change in answer if change.image in totals):
            total = totals[change.image]
            total.nodes += change.nodes
            total.freed += change.freed
            total.kept += change.kept
        return Changes(list(totals.values()), failed, silent)

    async def _ask(self, call: Call[R], cluster: bool) -> tuple[list[R], list[Trouble], list[Trouble]]:
        live, gone = await self._fanout.roll_call() if cluster else ([self._fanout.me()], [])
        names = {node.address: node.name for node in live}
        gathered = await self._fanout.gather(call, list(names), _PATIENCE)
        failed = [Trouble(names[at], at, why) for at, why in (gathered.refusals | gathered.silent).items()]
        silent = [Trouble(node.name, node.address, "it does not answer") for node in gone]
        return list(gathered.answers.values()), failed, silent
