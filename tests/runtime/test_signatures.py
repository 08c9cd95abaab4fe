"""Signatures are still found through the mirror. skopeo shares its code with CRI-O and podman."""

import base64
import hashlib
import json
import sys

import pytest
import yaml
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from p2pimg.runtime.crio import registries_conf, signatures
from p2pimg.runtime.routing import Routing
from tests.lab.box import Box
from tests.lab.daemon import Daemon
from tests.lab.images import Image, tar_layer
from tests.lab.needs import need_program
from tests.lab.registry import Registry
from tests.runtime.trees import plant, snapshot

ROOT = "/etc/containers"
PAYLOAD_TYPE = "application/vnd.dev.cosign.simplesigning.v1+json"
ATTACHED = {"use-sigstore-attachments": True}


def policy(scopes, default="insecureAcceptAnything"):
    rules = {scope: [rule if isinstance(rule, dict) else {"type": rule}] for scope, rule in scopes.items()}
    return json.dumps({"default": [{"type": default}], "transports": {"docker": rules}})


def sign(key, name, image):
    """The signed payload, and the annotations that carry its signature."""
    claim = {
        "identity": {"docker-reference": name},
        "image": {"docker-manifest-digest": image.manifest.digest},
    }
    payload = json.dumps({"critical": claim | {"type": "cosign container image signature"}, "optional": None})
    signature = base64.b64encode(key.sign(payload.encode(), ec.ECDSA(hashes.SHA256()))).decode()
    return payload.encode(), {"dev.cosignproject.cosign/signature": signature}


def attach(registry, image, payload, annotations):
    digest = f"sha256:{hashlib.sha256(payload).hexdigest()}"
    layer = {"mediaType": PAYLOAD_TYPE, "digest": digest, "size": len(payload), "annotations": annotations}
    manifest = json.loads(image.manifest.data) | {"layers": [layer]}
    with registry.client() as client:
        upload = client.request("POST", "/v2/app/blobs/uploads/").headers["Location"]
        target = f"{upload[upload.index('/v2/') :]}&digest={digest}"
        assert client.request("PUT", target, {}, payload).status == 201
        path = f"/v2/app/manifests/{image.manifest.digest.replace(':', '-')}.sig"
        headers = {"Content-Type": image.manifest.media_type}
        assert client.request("PUT", path, headers, json.dumps(manifest).encode()).status == 201


@pytest.mark.real
def test_signatures_are_still_found(tmp_path, network):
    need_program("skopeo")
    key, image = ec.generate_private_key(ec.SECP256R1()), Image.of([tar_layer({"file": b"content"})])
    public = key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    names = "attached.test", "lookaside.test"
    with (
        Registry(tmp_path / "registry", network.hub, port=80) as registry,
        Box(network.add(), tmp_path / "box") as box,
    ):
        registry.push("app:1", image)
        attach(registry, image, *sign(key, "attached.test/app:1", image))
        payload, annotations = sign(key, "lookaside.test/app:1", image)
        stored = {
            "mimeType": PAYLOAD_TYPE,
            "payload": base64.b64encode(payload).decode(),
            "annotations": annotations,
        }
        file = f"/opt/signatures/app@{image.manifest.digest.replace(':', '=')}/signature-1"
        box.write(file, "\0sigstore-json\n" + json.dumps(stored))

        box.add_names(network.hub.address, *names)
        rule = {"type": "sigstoreSigned", "keyData": base64.b64encode(public).decode()}
        places = {"attached.test": ATTACHED, "lookaside.test": {"lookaside": "file:///opt/signatures"}}
        box.write(f"{ROOT}/policy.json", policy(dict.fromkeys(names, rule)))
        box.write(f"{ROOT}/registries.d/site.yaml", yaml.safe_dump({"docker": places}))
        box.write(
            f"{ROOT}/registries.conf",
            "".join(f'[[registry]]\nlocation="{x}"\ninsecure=true\n' for x in names),
        )

        def finds_signature(name):
            """Debian 12's skopeo is built without sigstore's verifier, but fetches what that would check."""
            box.run("skopeo", "--insecure-policy", "copy", f"docker://{name}/app:1", "dir:/opt/copy")
            return box.path("/opt/copy/signature-1").exists()

        output = box.run(
            sys.executable, "-m", "p2pimg", "runtime", "install", "--containers-dir", ROOT
        ).stdout
        assert "would not find them: lookaside.test" in output
        assert "systemctl reload crio" in output
        with Daemon(tmp_path / "daemon", host=box):
            registry.reset_counts()
            assert finds_signature("attached.test")
            assert {request.agent.partition("/")[0] for request in registry.requests()} == {"p2pimg"}
            assert finds_signature("lookaside.test")

            box.path(f"{ROOT}/{signatures.DROP_IN}").unlink()
            assert not finds_signature("attached.test")


def test_each_scope_is_repeated_under_the_mirrors_name_and_removed_again(tmp_path):
    scopes = {
        "*.k8s.io": ATTACHED,
        "quay.io/team": ATTACHED,
        "quay.io/team/old": {"use-sigstore-attachments": False},
    }
    before = snapshot(plant(tmp_path, {"registries.d/a.yaml": "\ufeff" + yaml.safe_dump({"docker": scopes})}))
    registries_conf.install(tmp_path, Routing())
    assert yaml.safe_load((tmp_path / signatures.DROP_IN).read_text())["docker"] == {
        f"127.0.0.1:5050/{scope.replace('*', 'registry')}": setting for scope, setting in scopes.items()
    }
    assert {outcome.action for outcome in registries_conf.install(tmp_path, Routing())} == {"unchanged"}
    registries_conf.remove(tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("files", "left_out"),
    [
        ({"policy.json": policy({"quay.io/team": "signedBy"})}, {"quay.io"}),
        ({"policy.json": policy({"ghcr.io": "insecureAcceptAnything"}, default="signedBy")}, {"quay.io"}),
        ({"policy.json": policy({"quay.io.example": "signedBy", "ghcr.io": "reject"})}, set()),
        (
            {"registries.conf": '[[registry]]\nlocation="quay.io/a"\nmirror=[{location="b.test/a"}]'},
            {"quay.io/a"},
        ),
    ],
)
def test_what_the_mirror_would_break_is_left_out_and_named(tmp_path, files, left_out):
    routing = Routing(only=frozenset({"quay.io", "ghcr.io"}))
    [outcome] = registries_conf.install(plant(tmp_path, files), routing)
    assert set(registries_conf.read_entries(outcome.path)) == routing.only - left_out
    assert all(name in outcome.note for name in left_out)


@pytest.mark.parametrize("files", [{"policy.json": "[]"}, {"registries.d/a.yaml": "docker: ["}])
def test_nothing_is_written_beside_a_broken_signature_setting(tmp_path, files):
    before = snapshot(plant(tmp_path, files))
    [outcome] = registries_conf.install(tmp_path, Routing())
    assert (outcome.action, outcome.path) == ("failed", tmp_path / next(iter(files)))
    assert snapshot(tmp_path) == before
