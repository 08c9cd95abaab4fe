"""Lifts the taint that keeps workloads off a new node until its mirror is up."""

from urllib.parse import quote

from p2pimg.runtime.kubernetes.api import in_cluster, persist

# A new node reaches the API's Service address only once kube-proxy or the CNI runs there.
PATIENCE_SECONDS = 600.0


async def lift_taint(node_name: str, key: str) -> None:
    """Removes the node's taints named `key`, whatever their effect. Raises Unavailable if it can't."""
    path = f"/api/v1/nodes/{quote(node_name, safe='')}"
    async with in_cluster() as api:

        async def attempt() -> None:
            node = await api.get(path)
            taints = node.get("spec", {}).get("taints") or []
            others = [taint for taint in taints if taint.get("key") != key]
            if others != taints:
                # The list is replaced whole, and controllers edit it just while a node starts.
                await api.amend(path, node, {"spec": {"taints": others}})

        await persist(attempt, PATIENCE_SECONDS)
