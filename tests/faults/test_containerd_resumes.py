"""When a daemon can't go on with a layer, real containerd finishes it from the registry."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2pimg.demo.images import Image
from p2pimg.oci.digest import Digest
from p2pimg.oci.manifest import OCI_MANIFEST, Manifest
from tests.faults.site import NAME, start
from tests.lab.containerd import VERSIONS, Containerd
from tests.lab.images import MIB, busybox_image, payload
from tests.lab.registry import Registry
from tests.lab.waiting import wait_for

pytestmark = pytest.mark.real

SIZE = 8 * MIB
STALL = 4 * MIB


@pytest.mark.parametrize(("version", "ending"), [*((v, "gives up") for v in VERSIONS), ("2", "is killed")])
def test_it_resumes_from_the_registry(wired, network, tmp_path, version, ending):
    """The daemon reaches the registry by a way that stalls, and containerd by one that works."""
    image = busybox_image([SIZE])
    manifest = Manifest(Digest(image.digest), OCI_MANIFEST, image.manifest.data)
    wired.registry.add("app", "1", Image(manifest, {Digest(b.digest): b.data for b in image.blobs}))
    wired.registry.faults.stall_after = STALL
    [daemon] = start(wired.add(1, "--max-wait", "2" if ending == "gives up" else "240", boxed=True))
    for host in (wired.origin, daemon.host.host):
        host.shape(None, None)
    with (
        Registry(tmp_path / "direct", host=network.hub) as direct,
        Containerd(daemon.host, version) as containerd,
        ThreadPoolExecutor(1) as background,
    ):
        reference = direct.push("app:1", image)
        containerd.use_mirror(NAME, direct.url)
        pull = background.submit(containerd.cri_pull, reference)
        if ending == "is killed":
            served = image.layers[0].size + STALL - MIB
            wait_for(lambda: daemon.metric("p2pimg_sent_bytes_total", destination="client") > served, "half")
            daemon.kill()
        pull.result()
        summed = containerd.run(reference, "sha256sum", "/data/0")
        assert summed.split()[0] == hashlib.sha256(payload(0, SIZE)).hexdigest()
        assert direct.counts().blob_gets == 1
        assert direct.counts().blob_bytes <= SIZE - STALL + 2 * MIB
    if ending == "gives up":
        assert daemon.metric("p2pimg_events_total", event="cut_short") == 1
