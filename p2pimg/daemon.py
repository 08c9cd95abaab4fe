"""Puts the daemon together from its settings, runs it, and stops it cleanly."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import uvloop
from aiohttp import web

from p2pimg import __version__
from p2pimg.admin.copies.adoption import Adopter
from p2pimg.admin.copies.keeper import Keeper
from p2pimg.admin.copies.messages import ListAtRisk
from p2pimg.admin.doctor.checkup import Checkup
from p2pimg.admin.doctor.messages import Whereabouts
from p2pimg.admin.health import Health
from p2pimg.admin.heap import keep_trimmed
from p2pimg.admin.importing.imports import Imports
from p2pimg.admin.importing.upload import ImportUploads
from p2pimg.admin.metrics import Metrics
from p2pimg.admin.operations import Operations
from p2pimg.admin.preheat.models import HubModels
from p2pimg.admin.pulls.bypass import BypassWatch
from p2pimg.cluster.keys import Keys
from p2pimg.cluster.roster import Node
from p2pimg.cluster.service import Coordinator
from p2pimg.config import Settings
from p2pimg.hub.models import Models
from p2pimg.inheritance import Inheritance
from p2pimg.listening import listen, listen_for_peers
from p2pimg.logs import logging_to_stderr
from p2pimg.mirror.api import Mirror
from p2pimg.mirror.hub import HubMirror
from p2pimg.mirror.unpacking import ConfigHolder
from p2pimg.oci.address import Address
from p2pimg.oci.beat import until_beat
from p2pimg.oci.errors import Error, Invalid
from p2pimg.oci.manifest import Platform
from p2pimg.pull.puller import Puller
from p2pimg.reloading import Reloader, bypass_findings
from p2pimg.runtime.containerd.config import discards_layers
from p2pimg.runtime.kubernetes.taint import lift_taint
from p2pimg.store import folder
from p2pimg.store.cache import Cache
from p2pimg.store.content import ContentStore
from p2pimg.wiring import (
    image_lister,
    limits_of,
    make_fast_unpack,
    make_parts,
    make_unpacker,
    read_keys,
    update_parts,
)

log = logging.getLogger(__name__)

_THREADS = 16
_KEY_POLL = 2.0
_YOUNG_OBJECTS = 10_000


def run(settings: Settings, flags: Mapping[str, list[str]] | None = None) -> None:
    """With the `flags` that the settings were loaded from, it follows changes of the config file."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))
    if settings.containerd_root and not os.access(settings.containerd_root, os.X_OK):
        raise Invalid(f"--containerd-root: can't read the folder {settings.containerd_root}")
    keys = read_keys(settings)
    gc.freeze()  # the imported modules would be searched for garbage again and again
    gc.set_threshold(_YOUNG_OBJECTS)
    with logging_to_stderr(settings.log_level, settings.log_format), folder.claim(settings.folder):
        uvloop.run(_serve(settings, keys or [folder.node_secret(settings.folder)], flags))


async def _serve(settings: Settings, keys: list[str], flags: Mapping[str, list[str]] | None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS, "disk"))
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stop.set)
    cache = Cache(settings.folder, settings.cache_size, settings.min_free)
    await asyncio.to_thread(cache.load)
    await Daemon(settings, cache, keys, await asyncio.to_thread(Keys, keys[0], keys[1:])).run(stop, flags)


class Daemon:
    def __init__(self, settings: Settings, cache: Cache, key_texts: list[str], keys: Keys) -> None:
        self.settings, self._key_texts = settings, key_texts
        self.inheritance = Inheritance(settings)
        self.parts = make_parts(settings, cache, keys, self.inheritance)
        network, coordinators, swarm = self.parts.network, self.parts.coordinators, self.parts.swarm
        self._use_keys(keys)
        root = settings.containerd_root
        discards = bool(root) and discards_layers(settings.containerd_config)
        self.content = ContentStore(cache, root, discards=discards) if root else None
        self.coordinator = Coordinator(coordinators, lambda registry: limits_of(self.settings, registry))
        name, platform = settings.node_name or socket.gethostname(), settings.platform or Platform.local()
        node = Node(network.address, name, settings.zone, str(platform), __version__, dict(settings.label))
        self.puller = Puller(self.parts, node, self.content)
        self.health = Health(lambda: swarm.silent_polls if swarm else 0)
        self.health.obstacle = network.obstacle
        self.fast_unpack = make_fast_unpack(settings)
        holder = ConfigHolder(self.puller, self.fast_unpack) if self.fast_unpack else None
        self.mirrors = [Mirror(self.puller, holder=holder), Mirror(self.puller, trusted=False)]
        self.mirrors.append(Mirror(self.puller, trusted=False, takes_logins=True))
        self.models = Models(self.puller)
        self.hub = HubMirror(self.models)
        self.operations = Operations(
            self.puller,
            self.coordinator.budgets,
            make_unpacker(settings),
            secret_folder=None if settings.cluster_key_file else settings.folder,
            keep_warm=settings.keep_warm,
            keep_warm_unpack=settings.keep_warm_unpack,
            models=HubModels(self.models),
        )
        self.operations.keep_warm.use_files(settings.warm_pools, settings.pull_secrets_dir)
        admin, fanout = self.operations.admin, self.operations.fanout
        warmer = self.operations.keep_warm.warmer
        self.adopter = Adopter(self.puller, warmer.planner)
        self.copies = Keeper(self.puller, fanout, warmer, self.adopter, self.operations.conditions)
        admin.add(ListAtRisk, self.copies.list_at_risk)
        self.imports = Imports(self.puller, fanout)
        self.uploads = ImportUploads(self.puller, admin, self.imports)
        paths = settings.hosts_dir, settings.containerd_config, settings.containerd_socket
        hosts, config_file, runtime = (str(path.absolute()) for path in paths)
        whereabouts = Whereabouts(hosts, config_file, runtime, bool(self.content))
        inherited = partial(self.inheritance.findings, self.parts.rules)
        Checkup(
            self.parts,
            admin,
            fanout,
            whereabouts,
            self.operations.conditions,
            fast_unpack=self.fast_unpack,
            inherited=inherited,
        )
        self._services: list[asyncio.Task[None]] = []
        self._apply(settings)

    def _apply(self, settings: Settings) -> None:
        """Puts the options of `config.LIVE` into force."""
        update_parts(self.parts, settings)
        if self.fast_unpack:
            self.fast_unpack.min_free = settings.min_free
        self.settings, self.puller.node.labels = settings, dict(settings.label)
        self.coordinator.budgets.refresh_limits()
        logging.getLogger("p2pimg").setLevel(settings.log_level.upper())
        for mirror in self.mirrors:
            mirror.bypass_all, mirror.bypassed = settings.bypass, settings.bypass_registry
        self.operations.conditions.report("bypass", bypass_findings(settings))
        self.copies.counter.minimum = settings.min_copies
        self.operations.keep_warm.configure(settings.keep_warm, settings.keep_warm_unpack)

    async def run(self, stop: asyncio.Event, flags: Mapping[str, list[str]] | None = None) -> None:
        settings, parts = self.settings, self.parts
        async with AsyncExitStack() as stack:
            stack.push_async_callback(parts.cache.records.save)
            stack.push_async_callback(self._stop_services)
            self._start(parts.network.run())
            if self.fast_unpack:
                self._start(self.fast_unpack.run())
            if parts.swarm:
                await asyncio.to_thread(parts.swarm.start)
                self._start(parts.swarm.run())
            if settings.peer_address:
                tls, on_stream = parts.network.server_context(), self.puller.transfers.accept_stream
                await listen_for_peers(stack, settings.peer_address, parts.network.app, tls, on_stream)
                stack.callback(self.puller.transfers.close_streams)
            await stack.enter_async_context(parts.upstreams)
            stack.push_async_callback(parts.tasks.close)
            sites = [await listen(stack, *door) for door in self._doors()]
            if self.content:
                await self.content.scan()
                self._start(self.content.run())
            if settings.containerd_root:
                self._start(BypassWatch(self.puller, settings.containerd_root).run())
            if list_images := image_lister(settings):
                self._start(self.adopter.run(list_images))
            for service in (
                parts.coordinators,
                self.coordinator,
                self.puller.announcer,
                parts.cache,
                self.health,
                self.operations,
                self.copies,
                self.puller.journal,
            ):
                self._start(service.run())
            self._start(parts.cache.records.run())
            self._start(keep_trimmed())
            self._start(self._follow_keys())
            self._start(self.inheritance.run(parts.rules))
            if flags is not None:
                reloader = Reloader(flags, settings, self._apply, self.operations.conditions)
                asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.hang_up)
                self._start(reloader.run())
            self._start(self.imports.run())
            parts.tasks.spawn(self.uploads.recover())
            parts.tasks.spawn(self._become_ready())
            log.info("listening", extra={"listen": str(settings.listen), "release": __version__})
            stopping = parts.tasks.spawn(stop.wait())
            await asyncio.wait([stopping, *self._services], return_when=asyncio.FIRST_COMPLETED)
            for failed in (task for task in self._services if task.done()):
                log.error("a service ended", exc_info=failed.exception())
                raise Error("an internal error stopped the daemon; see its log")
            await self._drain(sites)
        log.info("stopped")

    def _doors(self) -> list[tuple[str, Address, web.Application]]:
        settings, metrics = (
            self.settings,
            Metrics(self.puller, self.coordinator, self.operations.conditions, fast_unpack=self.fast_unpack),
        )
        plans: list[tuple[str, Address | None, list[Callable[[web.Application], None]]]] = [
            (
                "--listen",
                settings.listen,
                [
                    part.add_routes
                    for part in (self.mirrors[0], self.hub, self.health, metrics, self.operations)
                ],
            ),
            ("--public-listen", settings.public_listen, [self.mirrors[1].add_routes]),
            ("--pod-listen", settings.pod_listen, [self.mirrors[2].add_routes, self.hub.add_pod_routes]),
            (
                "--metrics-listen",
                settings.metrics_listen,
                [self.health.add_routes, metrics.add_routes, self.operations.add_wait_route],
            ),
        ]
        doors = []
        for flag, address, routes in plans:
            if address:
                doors.append((flag, address, app := web.Application(client_max_size=1 << 20)))
                for add in routes:
                    add(app)
        return doors

    def _start(self, service: Coroutine[Any, Any, None]) -> None:
        self._services.append(asyncio.create_task(service))

    async def _stop_services(self) -> None:
        await asyncio.sleep(0.05)  # for the last messages to leave
        for task in self._services:
            task.cancel()
        await asyncio.gather(*self._services, return_exceptions=True)

    async def _become_ready(self) -> None:
        coordinators, settings = self.parts.coordinators, self.settings
        await coordinators.settled.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self.puller.announcer.announced.wait()
                await self.operations.fanout.enrol()
                await self.operations.orders.compared.wait()  # it may have missed an eviction
        if self.fast_unpack:
            await self.fast_unpack.wait_until_started()
        self.health.ready = True
        log.info("ready", extra={"address": self.parts.network.address, "peers": len(coordinators.live())})
        if settings.startup_taint:
            deadline = time.monotonic() + settings.startup_taint_deadline
            while coordinators.configured and not coordinators.live() and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.25)
            try:
                await lift_taint(self.puller.node.name, settings.startup_taint)
            except Error as error:
                log.error("can't lift the start-up taint", extra={"error": str(error)})

    async def _drain(self, sites: list[web.BaseSite]) -> None:
        """New connections are refused, which sends their clients to the registry. Open responses finish."""
        log.info("draining")
        self.health.ready = False
        self.puller.announcer.leave()
        deadline = time.monotonic() + self.settings.drain_timeout

        async def stop_listening() -> None:
            await asyncio.gather(*(mirror.finish_ranges(deadline) for mirror in self.mirrors))
            for site in sites:
                await site.stop()

        await asyncio.gather(stop_listening(), self.puller.transfers.drain(deadline))
        quiet = 0
        while quiet < 3 and time.monotonic() < deadline:  # a pull's next request follows on its last
            is_busy = self.hub.open_requests or any(mirror.open_requests for mirror in self.mirrors)
            quiet = 0 if is_busy else quiet + 1
            await asyncio.sleep(0.05)

    def _use_keys(self, keys: Keys) -> None:
        self.parts.network.rekey(keys)
        if swarm := self.parts.swarm:
            swarm.secret, swarm.identity = keys.secret("info-hashes"), keys.swarm_identity

    async def _follow_keys(self) -> None:
        complaint = ""
        while True:
            await asyncio.sleep(until_beat(_KEY_POLL))
            try:
                texts = await asyncio.to_thread(read_keys, self.settings)
            except Error as error:
                if complaint != (complaint := str(error)):
                    log.warning("keeping the last good cluster key", extra={"error": complaint})
                continue
            if texts and texts != self._key_texts:
                self._key_texts, complaint = texts, ""
                trusted = self.parts.network.keys.trusted
                self._use_keys(await asyncio.to_thread(Keys, texts[0], texts[1:]))
                if trusted - self.parts.network.keys.trusted:
                    self.puller.transfers.close_streams()
                log.info("the cluster keys have changed", extra={"keys": len(texts)})
