"""What `fastUnpack.enabled` adds to the chart. tests/kubernetes/test_real_cluster.py runs it."""

import pytest

from tests.kubernetes.test_chart import pod, render

pytestmark = pytest.mark.real


def containers(values, workload=("DaemonSet", "")):
    return {one["name"]: one for one in pod(render(values)[workload])["containers"]}


def mounted(container):
    return {mount["mountPath"]: not mount.get("readOnly") for mount in container["volumeMounts"]}


def test_the_privileges_are_in_a_container_of_their_own_and_off_by_default():
    before, after = containers({}), containers({"fastUnpack": {"enabled": True}})
    unpacker = after.pop("unpacker")
    assert after.keys() == before.keys()
    assert after["p2pimg"]["securityContext"] == before["p2pimg"]["securityContext"]
    assert mounted(after["p2pimg"]) == mounted(before["p2pimg"]) | {"/run/p2pimg-unpacker": False}
    assert {"name": "P2PIMG_FAST_UNPACK", "value": "true"} in after["p2pimg"]["env"]
    assert not {"env", "ports"} & set(unpacker)
    assert mounted(unpacker) == {
        "/run/p2pimg-unpacker": True,
        "/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs": True,
        "/run/containerd": False,
        "/etc/containerd": False,
    }


@pytest.mark.parametrize(
    ("root", "used"), [("/data/containerd/", "/data/containerd"), ("", "/var/lib/containerd")]
)
def test_it_follows_containerds_paths_and_leaves_coordinators_alone(root, used):
    values = {"fastUnpack": {"enabled": True}, "containerd": {"root": root}, "coordinators": {"replicas": 1}}
    assert f"--containerd-root={used}" in containers(values)["unpacker"]["args"]
    objects = render(values)
    [coordinators] = [item for (kind, _), item in objects.items() if kind == "Deployment"]
    assert "unpacker" not in str(coordinators)
