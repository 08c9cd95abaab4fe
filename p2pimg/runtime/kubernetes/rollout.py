"""Waits for a DaemonSet. Helm waits only for hooks that are Jobs, and the uninstall hook is a DaemonSet."""

from p2pimg.runtime.kubernetes.api import TryAgain, in_cluster, persist


async def wait_for_daemonset(namespace: str, name: str, seconds: float) -> int:
    """Returns the number of nodes once its pod is ready on each. Raises Unavailable after `seconds`."""
    async with in_cluster() as api:

        async def attempt() -> int:
            daemonset = await api.get(f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}")
            status = daemonset.get("status", {})
            ready, wanted = status.get("numberReady", 0), int(status.get("desiredNumberScheduled", 0))
            # Until its controller has seen it, a DaemonSet wants no pods and so looks done.
            if status.get("observedGeneration", 0) < daemonset["metadata"]["generation"] or ready < wanted:
                raise TryAgain(f"{name} is ready on {ready} of {wanted} nodes after {seconds:g} s")
            return wanted

        return await persist(attempt, seconds)
