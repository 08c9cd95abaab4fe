"""Preheat picks the image that containerd would."""

import json

import pytest

from p2pimg.oci.digest import Digest
from p2pimg.oci.manifest import OCI_INDEX, Manifest, Platform


def picked(machine, offered):
    entries = [{"digest": Digest.of(name.encode()), "size": 1} for name in offered]
    for entry, name in zip(entries, offered, strict=True):
        if name != "any":
            entry["platform"] = dict(
                zip(("os", "architecture", "variant"), ["linux", *name.split("/")], strict=False)
            )
    body = json.dumps({"manifests": entries}).encode()
    child = Manifest(Digest.of(body), OCI_INDEX, body).child_for(Platform.parse(f"linux/{machine}"))
    return next((name for name in offered if child and child.digest.matches(name.encode())), None)


@pytest.mark.parametrize(
    ("machine", "offered", "expected"),
    [
        ("amd64", "amd64/v3 amd64/v1", "amd64/v1"),
        ("x86_64", "amd64/v3 amd64", "amd64"),
        ("amd64", "amd64/v3", None),
        ("amd64/v3", "amd64 amd64/v4 amd64/v2", "amd64/v2"),
        ("amd64", "any arm64 386", "386"),
        ("amd64", "arm64 any", "any"),
        ("arm", "arm/v5 arm/v7", "arm/v7"),
        ("arm/v6", "arm/v7 arm/v5", "arm/v5"),
        ("arm/7", "arm/v6 arm", "arm"),
        ("aarch64", "arm/v7 arm64/v8", "arm64/v8"),
        ("ARM64/v8", "arm64/v9 aarch64", "aarch64"),
        ("arm64", "amd64 arm/v6 arm/v7", "arm/v7"),
        ("arm64/v9", "arm64 arm64/v8.6 arm64/v8.5", "arm64/v8.5"),
        ("s390x", "amd64 s390x", "s390x"),
    ],
)
def test_the_best_that_the_machine_can_run(machine, offered, expected):
    assert picked(machine, offered.split()) == expected
