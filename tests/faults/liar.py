"""`p2pimg` with a fault that no disk can give it: it sends damaged bytes without noticing.

    python -m tests.faults.liar serve ...

Copy its blobs to a folder `pristine` beside its data folder, and `damage` the originals.
"""

from p2pimg.cli.main import main
from p2pimg.store import blob
from p2pimg.store.files import Extent


def damage(data: bytes) -> bytes:
    """Something in every block."""
    damaged = bytearray(data)
    damaged[::4096] = bytes(byte ^ 1 for byte in damaged[::4096])
    return bytes(damaged)


def open_verified(path, *rest, verified=blob.open_verified):
    """Checks the good copy, and gives the file at `path` all the same."""
    pristine = path.parents[2].with_name("pristine") / path.parent.name / path.name
    if not pristine.exists():
        return verified(path, *rest)
    with (extent := verified(pristine, *rest)).file:
        return Extent(path.open("rb", buffering=0), 0, extent.length)


if __name__ == "__main__":
    blob.open_verified = open_verified
    main()
