"""`p2pimg` with a fault that no disk can give it: it sends damaged bytes without noticing.

    python -m tests.faults.liar swarm|http serve ...

For the swarm, copy its blobs to a folder `pristine` beside its data folder, and `damage` the originals.
"""

import sys

from p2pimg.cli.main import main
from p2pimg.store import blob
from p2pimg.store.files import Extent


def damage(data: bytes) -> bytes:
    """Something in every block."""
    damaged = bytearray(data)
    damaged[::4096] = bytes(byte ^ 1 for byte in damaged[::4096])
    return bytes(damaged)


def lie(how: str) -> None:
    verified, read = blob.open_verified, Extent.read

    def open_verified(path, *rest):
        """libtorrent reads the file at `path`. Everything else gets a good copy."""
        pristine = path.parents[2].with_name("pristine") / path.parent.name / path.name
        return verified(pristine if pristine.exists() else path, *rest)

    if how == "swarm":
        blob.open_verified = open_verified
    else:
        Extent.read = lambda self, *where: damage(read(self, *where))


if __name__ == "__main__":
    lie(sys.argv.pop(1))
    main()
