"""Ways in which a registry can be wrong, and still serve containerd or containers/image.

They come from what those clients tolerate: containerd's core/remotes/docker, and containers/image's docker
package. Each function sets one up on a registry, and is called again before each pull.
"""

import asyncio
import gzip
import json
import zlib

import zstandard
from aiohttp import web

from p2pimg.demo.registry import refusal
from tests.upstream.faulty import FaultyRegistry

LOGIN = ("ann", "secret")
TOKEN = {"token": "of-the-other-host", "access_token": "of-the-other-host"}
MISBEHAVIOURS = {}
COMPRESSORS = {
    "gzip": lambda body: gzip.compress(body, 1),
    "deflate": lambda body: zlib.compress(body, 1, -zlib.MAX_WBITS),
    "zstd": zstandard.compress,
}


def encode(body, content_encoding):
    for name in content_encoding.lower().split(", "):
        body = COMPRESSORS[name](body)
    return body


class OddRegistry(FaultyRegistry):
    """`instead(ask)` may answer first, and `amend(ask, response)` may change any answer before it is sent."""

    login = None
    encoding = ""  # of blobs, whatever the request accepts

    def instead(self, ask):
        return None

    def amend(self, ask, response):
        pass

    async def answer(self, ask):
        response = self.instead(ask)
        if asyncio.iscoroutine(response):
            response = await response
        response = await super().answer(ask) if response is None else response
        if not response.prepared:
            self.amend(ask, response)
        return response

    async def send(self, ask, response, body):
        self.amend(ask, response)
        if self.encoding and body:
            packed = encode(body, self.encoding)
            self.counts.blob_bytes += len(body) - len(packed)
            body, response.content_length = packed, len(packed)
            response.headers["Content-Encoding"] = self.encoding
        await super().send(ask, response, body)

    def make_private(self, auth="bearer"):
        self.auth, self.login, self.private = auth, LOGIN, {"app": {LOGIN[0]}}
        self.users.update([LOGIN])


def tolerated_by(*clients):
    def register(arrange):
        MISBEHAVIOURS[arrange.__name__] = arrange, set(clients)
        return arrange

    return register


both = tolerated_by("containerd", "skopeo")


@both
def blob_head_gives_404(registry):
    registry.faults.blob_head_status = 404


@both
def blob_head_gives_a_wrong_size(registry):
    registry.faults.blob_head_size = 7


@both
def blobs_are_chunked_with_no_range_and_no_size(registry):
    registry.faults.no_length = registry.faults.no_range = True
    registry.instead = lambda ask: web.Response() if ask.kind == "blob_head" else None


@both
def any_range_is_rejected(registry):
    registry.faults.blob_head_status = 405
    registry.instead = lambda ask: refusal(400, "UNSUPPORTED") if "Range" in ask.http.headers else None


@tolerated_by("containerd")
def bodies_are_cut(registry):
    registry.faults.cut_after = 700_000


@tolerated_by("containerd")
def a_resumed_part_comes_with_200(registry):
    registry.faults.cut_after = 700_000
    registry.amend = lambda ask, response: response.status == 206 and response.set_status(200)


@tolerated_by("containerd")
def a_resumed_part_has_no_content_range(registry):
    registry.faults.cut_after = 700_000
    registry.amend = lambda ask, response: response.headers.pop("Content-Range", None)


@tolerated_by("containerd")
def a_proxy_answers_203(registry):
    registry.amend = lambda ask, response: response.status == 200 and response.set_status(203)


@both
def a_proxy_gzips_every_body(registry):
    def amend(ask, response):
        if ask.http.method == "GET" and getattr(response, "body", None):
            response.body, response.headers["Content-Encoding"] = gzip.compress(response.body), "gzip"

    registry.make_private()
    registry.encoding, registry.amend = "gzip", amend


@tolerated_by("containerd")
def a_proxy_compresses_blobs_with_deflate_and_then_zstd(registry):
    registry.encoding = "deflate, ZSTD"


@both
def manifest_head_gives_405(registry):
    registry.faults.manifest_head_status = 405


@tolerated_by("skopeo")
def manifest_head_gives_403(registry):
    registry.faults.manifest_head_status = 403


def by_tag_only(registry, methods):
    def instead(ask):
        is_served = ":" not in ask.target and ask.http.method in methods
        return refusal(404, "MANIFEST_UNKNOWN") if ask.section == "manifests" and not is_served else None

    registry.instead = instead


@tolerated_by("skopeo")
def a_manifest_is_given_only_to_a_get_by_tag(registry):
    by_tag_only(registry, ["GET"])


@tolerated_by("skopeo")
def a_manifest_is_not_given_by_digest(registry):
    by_tag_only(registry, ["GET", "HEAD"])


@both
def no_digest_header(registry):
    registry.faults.no_digest_header = {"HEAD", "GET"}


@both
def the_manifest_type_has_a_charset(registry):
    registry.faults.manifest_type = "application/vnd.oci.image.manifest.v1+json; charset=utf-8"


@tolerated_by("containerd")
def requests_time_out_four_times(registry):
    registry.fail_next(4, 408, "manifest_head")
    registry.fail_next(4, 408, "blob_get")


@tolerated_by("containerd")
def a_gateway_fails_in_turns(registry):
    for status in (500, 504, 500):
        registry.fail_next(1, status, "manifest_head")


@both
def everything_is_redirected(registry):
    registry.faults.redirect_blobs = registry.faults.redirect_manifests = True


@tolerated_by("containerd")
def another_host_has_a_challenge_of_its_own(registry):
    """That host fails any request that brings it the registry's login or token."""
    registry.make_private()
    registry.faults.redirect_blobs = True

    def instead(ask):
        if ask.http.url.port != registry.blob_port:
            return None
        offered = ask.http.headers.get("Authorization")
        if ask.kind == "token":
            is_ours = ask.http.headers["User-Agent"].startswith("p2pimg")
            return refusal(400, "LEAK") if offered and is_ours else web.json_response(TOKEN)
        if offered == f"Bearer {TOKEN['token']}":
            return registry.serve_blob(ask, registry.repositories[ask.name].blobs[ask.target])
        challenge = f'Bearer realm="{registry.url_of(registry.blob_port)}/token",service="other"'
        is_leak = offered and ask.http.headers["User-Agent"].startswith("p2pimg")
        return refusal(400, "LEAK") if is_leak else refusal(401, "DENIED", {"WWW-Authenticate": challenge})

    registry.instead = instead


@tolerated_by("skopeo")
def only_the_ping_has_a_challenge(registry):
    registry.make_private()
    registry.amend = lambda ask, response: (
        ask.kind == "ping" or response.headers.pop("WWW-Authenticate", None)
    )


@tolerated_by("skopeo")
def a_private_repository_hides_behind_404(registry):
    registry.make_private("basic")

    def instead(ask):
        is_stranger = ask.name and "Authorization" not in ask.http.headers
        return refusal(404, "NAME_UNKNOWN") if is_stranger else None

    registry.instead = instead


@both
def the_challenge_names_another_scope(registry):
    registry.make_private()

    def amend(ask, response):
        if challenge := response.headers.get("WWW-Authenticate"):
            response.headers["WWW-Authenticate"] = challenge.replace("repository:app:pull", "registry:x:*")

    registry.amend = amend


@tolerated_by("containerd")
def the_token_service_refuses_a_get(registry):
    registry.make_private()
    registry.instead = lambda ask: (
        refusal(401, "UNAUTHORIZED") if (ask.kind, ask.http.method) == ("token", "GET") else None
    )


@both
def the_token_service_takes_no_post_and_states_no_lifetime(registry):
    registry.make_private()
    registry.faults.token_methods = ("GET",)

    def amend(ask, response):
        if ask.kind == "token" and response.status == 200:
            response.body = json.dumps({"access_token": json.loads(response.body)["token"]}).encode()

    registry.amend = amend
