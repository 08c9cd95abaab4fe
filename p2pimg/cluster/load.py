"""What a node can tell of overload, for `/metrics` and `doctor`."""

from collections.abc import Mapping
from typing import Literal, get_args

from p2pimg.cluster.coordinators import Coordinators

Coordination = Literal["coordinators", "stand_ins", "itself"]


def coordination(coordinators: Coordinators) -> Coordination:
    """Who answers this node's calls. A node with no --peers is its own coordinator by choice."""
    return "itself" if coordinators.alone else "stand_ins" if coordinators.standing_in else "coordinators"


def metric_rows(coordinators: Coordinators) -> list[tuple[str, str, str, Mapping[str, float] | float]]:
    """The name, help, labels and value of each."""
    network, now = coordinators.network, coordination(coordinators)
    slowest = max(map(network.round_trip, coordinators.live()), default=0)
    states = {state: state == now for state in get_args(Coordination)}
    return [
        ("loop_lag_seconds", "How late the event loop has lately run", "", network.lag()),
        ("coordinator_round_trip_seconds", "The slowest recent call to a coordinator", "", slowest),
        ("coordination", "1 for whoever answers this node's calls", "by", states),
        ("peer_silences_total", "Peers counted as down for their silence", "", network.silences),
        ("handshakes_total", "Links dialled or accepted", "", network.handshakes),
    ]
