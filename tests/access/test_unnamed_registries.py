"""A registry that only a client's `ns` names: a tenant may run it."""

import ssl

from p2pimg.demo.images import Image
from tests.access.site import Upstream
from tests.lab.daemon import Daemon
from tests.upstream.faulty import in_thread
from tests.upstream.test_tls_and_proxies import issue, save

ANN = ("ann", "secret")


def test_it_must_send_a_manifest_itself_to_have_it_served(tmp_path):
    ca, tls = issue("CA"), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    save(issue("registry", ca), tmp_path / "server.pem")
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    with in_thread(Upstream(auth="bearer")) as (home, _), in_thread(Upstream(tls=tls)) as (other, _):
        home.name, other.name = "home.test", f"127.0.0.1:{other.port}"
        save(ca, tmp_path / "certs" / other.name / "ca.crt")
        home.users, home.private = dict([ANN]), {"app": {"ann"}}
        private, honest = home.publish("app:1", 1000), other.publish("own:1", 1000)
        other.add("copy", "1", Image(private.manifest, {}))
        other.faults.wrong_bytes.add(private.manifest.digest)  # it answers the HEAD, and lacks the bytes
        options = ["--certs-dir", tmp_path / "certs", "--tag-ttl", "0"]
        with Daemon(tmp_path / "daemon", {home.name: home.url}, options=options) as daemon:
            assert other.resolve(daemon, "own:1") == 403  # by default, `ns` can't name loopback
            assert other.counts.connections == 0
            daemon.options.append("--allow-local-upstreams")
            daemon.restart()
            assert [other.pull(daemon, "own:1").size for _ in range(3)] == [honest.size] * 3
            assert other.counts.requests["manifest_get"] == 1
            home.pull(daemon, "app:1", ANN)
            for target in ("1", private.manifest.digest):
                assert other.ask(daemon, f"copy/manifests/{target}").status == 502
