"""Who may read what. Cached or not, a client gets only what the registry would give it.

Two facts must hold. The item (a tag, or a manifest or blob by digest) was seen in this very repository, by
the registry's own answer: a manifest that merely lists a digest proves nothing. And the registry granted
one of the client's logins this repository, within --auth-ttl.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import msgspec

from p2pimg.cluster import wire
from p2pimg.cluster.facts import Fact
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Denied, Error, NotFound, Unavailable
from p2pimg.oci.login import ANONYMOUS, Login
from p2pimg.oci.manifest import Descriptor
from p2pimg.oci.reference import Repository
from p2pimg.pull.knowledge import Knowledge, Question
from p2pimg.pull.parts import Parts

log = logging.getLogger(__name__)

_GRANTED = b"granted"

Probe = Callable[[Login], Awaitable[tuple[Descriptor, float]]]  # also gives the age of the login's check


@dataclass(frozen=True, slots=True)
class Access:
    repository: Repository
    logins: tuple[Login, ...]  # to try in order
    trusted: bool = True  # False: not a client of this node, so the node's own privileges don't apply


class _Item(msgspec.Struct, array_like=True):
    digest: Digest
    size: int
    media_type: str = ""


def tag_key(repository: Repository, tag: str) -> str:
    return f"tag/{repository}:{tag}"


def manifest_key(repository: Repository, digest: Digest) -> str:
    return f"manifest/{repository}@{digest}"


def blob_key(repository: Repository, digest: Digest) -> str:
    return f"blob/{repository}@{digest}"


def item_fact(key: str, descriptor: Descriptor, *, lasting: bool = False, stretch: float = 1) -> Fact:
    """A `lasting` item needs no registry and no login: it is how imported images exist."""
    value = wire.encode(_Item(descriptor.digest, descriptor.size, descriptor.media_type))
    return Fact(key, value, 0, lasting, stretch)


def descriptor_of(fact: Fact) -> Descriptor:
    item = wire.decode(fact.value, _Item)
    return Descriptor(item.digest, item.size, item.media_type)


class Gate:
    def __init__(self, parts: Parts, knowledge: Knowledge) -> None:
        self._parts, self._policy, self._knowledge = parts, parts.policy, knowledge

    async def access(self, repository: Repository, offered: Login, *, trusted: bool = True) -> Access:
        """A pull secret goes first, so that its quota counts. Anonymous goes last, in case it is stale."""
        logins = [offered] if offered and trusted else []
        if trusted and self._parts.docker_config:
            try:
                logins.append(await self._parts.docker_config.login_for(repository.registry))
            except Error as error:
                log.warning("can't use --docker-config", extra={"error": str(error)})
        return Access(repository, tuple(dict.fromkeys([*logins, ANONYMOUS])), trusted)

    def fingerprint(self, login: Login) -> str:
        return self._parts.network.keys.fingerprint(login.username, login.secret) if login else ""

    async def admit(self, access: Access, key: str, probe: Probe) -> tuple[Descriptor, Access]:
        """The item, and the access with the logins that failed taken off its front."""
        errors: list[Error] = []
        for position, login in enumerate(access.logins):
            rest = Access(access.repository, access.logins[position:], access.trusted)
            try:
                return descriptor_of(await self._admit(rest, key, probe)), rest
            except (Denied, NotFound, Unavailable) as error:
                errors.append(error)
                if isinstance(error, Denied) and login and self._parts.docker_config:
                    self._parts.docker_config.forget(access.repository.registry)
        if self._is_open(access) and not any(isinstance(error, NotFound) for error in errors):
            fact = await self._knowledge.peek(key)
            if fact and fact.value:  # this node has no working login, and needs none
                return descriptor_of(fact), access
        # A login that the registry let in knows best whether the item exists.
        raise next((error for error in errors if isinstance(error, NotFound)), errors[0])

    async def _admit(self, access: Access, key: str, probe: Probe) -> Fact:
        repository, login = access.repository, access.logins[0]
        asker = self.fingerprint(login)
        grant_key = f"grant/{repository}#{asker}"
        probed: list[Fact] = []

        async def check() -> list[Fact]:
            self._parts.rules.check(repository.registry)
            try:
                descriptor, login_age = await probe(login)
            except Denied:
                if self._knowledge.get(grant_key) or login:
                    await self._knowledge.publish(Fact(grant_key, b""))  # so that no grace applies to it
                raise
            stretch = self._parts.permits.stretch(repository.registry)
            probed[:] = (
                item_fact(key, descriptor, stretch=stretch),
                Fact(grant_key, _GRANTED, login_age, stretch=1 if login else stretch),
            )
            return probed

        async def check_item() -> Fact:
            item, grant = await check()
            await self._knowledge.publish(grant)  # first, since those who wait for the item ask for it next
            return item

        async def check_grant() -> Fact:
            item, grant = await check()
            await self._knowledge.publish(item)
            return grant

        max_age = self._policy.tag_ttl if key.startswith("tag/") else math.inf
        item = await self._knowledge.need(
            Question(key, repository, max_age, check_item, asker, lambda _: True)
        )
        if item.lasting and access.trusted:
            return item
        self._parts.rules.check(repository.registry)
        if item.lasting:
            raise Denied(f"{repository} was imported, and is served only to this cluster's nodes")
        if probed or self._is_open(access):
            return item
        grace = self._policy.auth_ttl + self._policy.auth_grace if login else math.inf
        public = self._knowledge.get(f"grant/{repository}#") if login else None
        await self._knowledge.need(
            Question(
                grant_key,
                repository,
                self._policy.auth_ttl,
                check_grant,
                f"{asker}/{key}",  # a missing item says nothing about the login's other requests
                will_do=lambda stale: stale.age <= grace,
                has_alternative=bool(public and public.value),
            )
        )
        return probed[0] if probed else item

    def _is_open(self, access: Access) -> bool:
        name = str(access.repository)
        return access.trusted and any(
            fnmatchcase(name, pattern) for pattern in self._policy.open_repositories
        )
