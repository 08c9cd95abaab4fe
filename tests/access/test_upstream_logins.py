"""With a cache in front of a registry, each login goes only to the host that it is for."""

import base64
import json
from contextlib import ExitStack

import pytest

from p2pimg.demo.images import make_image
from tests.access.test_private import basic
from tests.lab.client import Client, PullError
from tests.lab.daemon import Daemon
from tests.lab.ports import free_port
from tests.upstream.faulty import FaultyRegistry, in_thread

OF_CACHE, OF_NODE, OF_POD = ("proxy", "caches-secret"), ("node", "nodes-secret"), ("pod", "pods-secret")


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream-logins")
    with ExitStack() as stack:
        cache, replica, origin = (
            stack.enter_context(in_thread(FaultyRegistry(auth="basic")))[0] for _ in range(3)
        )
        cache.users, replica.users, origin.users = dict([OF_CACHE]), dict([OF_POD]), dict([OF_NODE, OF_POD])
        logins = {f"127.0.0.1:{cache.port}": OF_CACHE, "registry.test": OF_NODE}
        auths = {
            host: {"auth": base64.b64encode(":".join(pair).encode()).decode()}
            for host, pair in logins.items()
        }
        (folder / "config.json").write_text(json.dumps({"auths": auths}))
        public = f"127.0.0.1:{free_port()}"
        options = ["--docker-config", folder / "config.json", "--public-listen", public]
        for url in (f"{replica.url}#same-login", origin.url):
            options += ["--upstream", f"registry.test={url}"]
        daemon = stack.enter_context(Daemon(folder / "daemon", {"registry.test": cache.url}, options=options))
        daemon.public_url = f"http://{public}"
        yield daemon, cache, replica, origin


def offered(registry):
    return {seen.headers["Authorization"] for seen in registry.log if "Authorization" in seen.headers}


@pytest.mark.parametrize("login", [None, OF_POD], ids=["no secret", "a pull secret"])
def test_each_host_sees_only_its_own(chain, login):
    daemon, cache, _, origin = chain
    name = "pod" if login else "node"
    for registry in (cache, origin):
        registry.log.clear()
    cached = cache.add(f"{name}/cached", "1", make_image([1000], f"{name}/cached"))
    assert daemon.pull(f"{name}/cached:1", login).size == cached.size
    assert not origin.log
    uncached = origin.add(f"{name}/uncached", "1", make_image([1000], f"{name}/uncached"))
    assert daemon.pull(f"{name}/uncached:1", login).size == uncached.size
    assert (offered(cache), offered(origin)) == ({basic(OF_CACHE)}, {basic(login or OF_NODE)})


def test_a_url_may_be_marked_to_get_the_registrys_logins(chain):
    daemon, _, replica, _ = chain
    image = replica.add("replicated", "1", make_image([1000], "replicated"))
    assert daemon.pull("replicated:1", OF_POD).size == image.size


def test_what_the_cache_grants_the_node_is_not_granted_to_strangers(chain):
    daemon, cache, _, _ = chain
    cache.add("nodes/own", "1", make_image([1000], "own"))
    daemon.pull("nodes/own:1")
    with Client(daemon.public_url, "registry.test") as client, pytest.raises(PullError, match="403"):
        client.pull("nodes/own:1")
