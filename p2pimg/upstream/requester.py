"""Gets an answer from a registry: logs in, tries its URLs in order, and queues again when throttled."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from p2pimg.oci.errors import Denied, Error, NotFound, Unavailable
from p2pimg.oci.login import Login
from p2pimg.oci.reference import Repository
from p2pimg.upstream.connection import basic
from p2pimg.upstream.endpoints import Endpoint, UpstreamRules, origin_of
from p2pimg.upstream.headers import Challenge, parse_challenge
from p2pimg.upstream.lanes import NoSpare
from p2pimg.upstream.permits import Urgency
from p2pimg.upstream.recent import Recent
from p2pimg.upstream.tokens import Token, Tokens
from p2pimg.upstream.wire import Call, Patience, Reply, Request, Throttled, Transient, Wire

T = TypeVar("T")

REST_SECONDS = 30.0  # how long a URL that failed is tried last
MAX_LOGINS = 4  # for one request


@dataclass(slots=True)
class Habits:
    """What has been learnt about one endpoint."""

    challenge: Challenge | None = None
    resting_until: float = 0.0
    ignores_range_until: float = 0.0
    refuses_blob_head: bool = False
    refuses_blob_head_until: float = 0.0


@dataclass(frozen=True, slots=True)
class Granted:
    reply: Reply
    checked: float | None  # when the token was issued; None if the request itself carried the login

    @property
    def login_age(self) -> float:
        return 0.0 if self.checked is None else time.monotonic() - self.checked


class Requester:
    def __init__(self, rules: UpstreamRules, wire: Wire, patience: Patience) -> None:
        self.patience = patience
        self.habits: Recent[Endpoint, Habits] = Recent(Habits, 1024)
        self._rules = rules
        self._wire = wire
        self._tokens = Tokens(wire)

    async def first_answer(
        self, repository: Repository, kind: str, urgency: Urgency, attempt: Callable[[Call], Awaitable[T]]
    ) -> T:
        """Run `attempt` on each URL until one succeeds. If none does, the last URL's failure stands."""
        endpoints = self._rules.endpoints(repository.registry)
        throttled: list[Endpoint] = []
        while True:
            now = time.monotonic()
            order = sorted(endpoints, key=lambda e: (e in throttled, self.habits[e].resting_until > now))
            failure: Unavailable | None = None
            throttled = []
            for endpoint in order:
                call = Call(endpoint, repository, kind, urgency, has_alternative=endpoint != order[-1])
                try:
                    return await self._twice(attempt, call)
                except Throttled as error:
                    throttled.append(endpoint)
                    self._rest(endpoint, error.retry_after or REST_SECONDS)
                except NoSpare:
                    raise
                except (NotFound, Denied):
                    if endpoint == endpoints[-1]:
                        raise
                except Unavailable as error:
                    failure = error if endpoint == endpoints[-1] else failure
                    self._rest(endpoint, REST_SECONDS)
            if failure and not throttled:
                raise failure
            if urgency is Urgency.SPARE:
                raise NoSpare(f"{repository.registry} is throttling")
            await asyncio.sleep(self.patience.retry)

    async def _twice(self, attempt: Callable[[Call], Awaitable[T]], call: Call) -> T:
        try:
            return await attempt(call)
        except Transient:
            await asyncio.sleep(self.patience.retry)
        return await attempt(call)

    def _rest(self, endpoint: Endpoint, seconds: float) -> None:
        self.habits[endpoint].resting_until = time.monotonic() + seconds

    async def request(
        self,
        call: Call,
        method: str,
        path: str,
        login: Login,
        headers: Mapping[str, str],
        max_token_age: float = math.inf,
        tolerate: tuple[int, ...] = (),
    ) -> Granted:
        """A reply of status 200, 206 or one to `tolerate`, which the caller must close."""
        if not call.endpoint.may_answer(path):
            raise NotFound(f"no host that may resolve tags knows {call.repository}/{path}")
        request = Request(method, call.endpoint.url(call.repository, path), headers)
        granted = await self._log_in(call, request, login, max_token_age)
        reply = granted.reply
        if reply.status in (200, 206, *tolerate):
            return granted
        await reply.skip()
        what = f"{call.repository}/{path.partition('?')[0]}"
        is_home = reply.origin == origin_of(call.endpoint.root)
        if reply.status == 404:
            raise NotFound(f"{what} is not known at {reply.host}")
        if reply.status in (401, 403) and is_home:
            raise Denied(f"{reply.host} refuses {'this login' if login else 'anonymous pulls'} for {what}")
        # A blob host's refusal says nothing of the login. Its signed URL may have expired in the queue.
        kind = Transient if reply.status >= 500 or reply.status == 408 or not is_home else Unavailable
        raise kind(f"{reply.host} answered {reply.status} for {what}")

    async def _log_in(self, call: Call, request: Request, login: Login, max_token_age: float) -> Granted:
        began = time.monotonic()
        issued_after = began - max_token_age
        habits = self.habits[call.endpoint]
        challenge = self._complete(habits.challenge, call)
        token = self._tokens.cached(call, login, issued_after)
        failure: Error | None = None
        if token:
            challenge = token.challenge
        elif challenge and challenge.scheme == "bearer":
            try:
                token = await self._tokens.get(call, login, challenge, issued_after)
            except NoSpare:
                raise
            except (Denied, Unavailable) as error:
                failure = error  # The remembered realm may be out of date, or not needed here: ask bare.

        for logins_left in reversed(range(MAX_LOGINS)):
            reply = await self._wire.send(call, _authorize(request, login, challenge, token))
            if reply.status not in (400, 401, 403) or reply.origin != origin_of(call.endpoint.root):
                break
            offered = parse_challenge(reply.headers.getall("WWW-Authenticate", ()))
            if offered:
                habits.challenge = replace(offered, scope="")
            wanted = self._complete(offered, call) or challenge
            # A token that has run out gives 401, or 400 at ECR Public; one that was just issued is a refusal.
            is_stale = token and (token.issued < began or time.monotonic() >= token.expires)
            if wanted is None or not logins_left or (wanted == challenge and not is_stale and not failure):
                break
            await reply.skip()
            if failure and wanted == challenge:
                raise failure
            if token:
                self._tokens.drop(call, login, token)
            challenge, token, failure = wanted, None, None
            if challenge.scheme == "bearer":
                token = await self._tokens.get(call, login, challenge, issued_after)
            elif not login.username:
                raise Denied(f"{reply.host} wants a user name and password for {call.repository}")
        if failure and reply.status == 404:  # some registries hide what a stranger may not see
            await reply.skip()
            raise failure
        return Granted(reply, token.issued if token else None)

    @staticmethod
    def _complete(challenge: Challenge | None, call: Call) -> Challenge | None:
        if challenge and challenge.scheme == "bearer" and not challenge.scope:
            return replace(challenge, scope=call.endpoint.scope(call.repository))
        return challenge


def _authorize(request: Request, login: Login, challenge: Challenge | None, token: Token | None) -> Request:
    if token:
        value = f"Bearer {token.value}"
    elif login.username and challenge and challenge.scheme == "basic":
        value = basic(login.username, login.secret)
    else:
        return request
    return replace(request, headers={**request.headers, "Authorization": value})
