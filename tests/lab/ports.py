"""Loopback ports that no other test, in this process or another, will be given."""

from __future__ import annotations

import os
import random
import socket
from collections import deque
from contextlib import ExitStack

# Below the kernel's ephemeral ports, so that no outgoing connection takes one while its server restarts.
_PORTS = range(15000, 32000)
_MOST_CLAIMS = 384
_claims: deque[int] = deque()


def free_port(count: int = 1) -> int:
    """The first of `count` consecutive free ports."""
    for _ in range(1000):
        first = random.SystemRandom().choice(_PORTS[:-count])
        try:
            with ExitStack() as stack:
                claims = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(count)]
                for port, claim in enumerate(claims, first):
                    # An abstract socket is a lock that all processes see and that leaves no file behind.
                    claim.bind(f"\0p2pimg-lab-port-{port}")
                    with socket.socket() as trial:
                        trial.bind(("127.0.0.1", port))
                _claims.extend(claim.detach() for claim in claims)
        except OSError:
            continue
        while len(_claims) > _MOST_CLAIMS:
            os.close(_claims.popleft())
        return first
    raise OSError(f"found no {count} consecutive free ports")
