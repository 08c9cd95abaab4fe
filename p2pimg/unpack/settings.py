"""What the unpacker needs to know, apart from the daemon's other settings."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Setup:
    socket: Path  # where the unpacker listens
    containerd_root: Path
    containerd_socket: Path
    containerd_config: Path
