"""`p2pimg cache`: lists, removes and unpins cached images."""

from typing import Annotated

import typer
from typer import Argument, Option

from p2pimg.admin.messages import Changes, Holdings, ListCache, Remove, Unpin
from p2pimg.cli import output
from p2pimg.cli.connection import AsJson, Connection, DaemonUrl, KeyFile
from p2pimg.oci.reference import Reference

app = output.new_app(
    """List, remove and unpin cached images, on one node or on all.

    \b
    Examples:
      p2pimg cache ls --cluster
      p2pimg cache unpin --cluster ghcr.io/org/trainer:v6
      p2pimg cache rm nginx:1.27
    """
)

Images = Annotated[list[str], Argument(metavar="IMAGE...", show_default=False)]
Cluster = Annotated[bool, Option("--cluster", help="On every live node, not only on this one.")]


@app.command()
def ls(
    images: Annotated[list[str] | None, Argument(metavar="[IMAGE]...", show_default=False)] = None,
    cluster: Cluster = False,
    daemon: DaemonUrl = None,
    key_file: KeyFile = None,
    as_json: AsJson = False,
) -> None:
    """List the images that are held, whole or in part.

    \b
    Examples:
      p2pimg cache ls
      p2pimg cache ls --cluster --json nginx:1.27
    """
    call = ListCache(_names(images or []), cluster)
    holdings = Connection(daemon, key_file).ask(call, timeout=120)
    if as_json:
        output.print_json(holdings)
    else:
        _print_holdings(holdings, cluster)
    if holdings.failed:
        raise typer.Exit(output.FAILED)


@app.command()
def rm(
    images: Images,
    cluster: Cluster = False,
    daemon: DaemonUrl = None,
    key_file: KeyFile = None,
    as_json: AsJson = False,
) -> None:
    """Unpin images and delete the layers that no other image needs.

    The runtime's own copy stays. An imported image loses its name on every node.

    \b
    Examples:
      p2pimg cache rm nginx:1.27
      p2pimg cache rm --cluster ghcr.io/org/trainer:v6
    """
    call = Remove(_names(images), cluster)
    changes = Connection(daemon, key_file).ask(call, timeout=180)
    for change in [] if as_json else changes.images:
        if change.nodes:
            kept = f"; {output.size(change.kept)} is still in use" if change.kept else ""
            where = output.counted(change.nodes, "node")
            output.say(f"{change.image}: freed {output.size(change.freed)} on {where}{kept}")
        if change.imported:
            output.say(f"{change.image}: the import is withdrawn from the cluster")
    _conclude(changes, "is not held", cluster, as_json)


@app.command()
def unpin(
    images: Images,
    cluster: Cluster = False,
    daemon: DaemonUrl = None,
    key_file: KeyFile = None,
    as_json: AsJson = False,
) -> None:
    """Let images that `preheat --pin` pinned be evicted again.

    \b
    Examples:
      p2pimg cache unpin --cluster ghcr.io/org/trainer:v6
    """
    call = Unpin(_names(images), cluster)
    changes = Connection(daemon, key_file).ask(call, timeout=120)
    for change in [] if as_json else changes.images:
        if change.nodes:
            output.say(f"{change.image}: unpinned on {output.counted(change.nodes, 'node')}")
    _conclude(changes, "is not pinned by preheat", cluster, as_json)


def _names(images: list[str]) -> list[str]:
    return [str(Reference.parse(image)) for image in images]


def _conclude(changes: Changes, lack: str, cluster: bool, as_json: bool) -> None:
    missed = [change.image for change in changes.images if not change.nodes and not change.imported]
    if as_json:
        output.print_json(changes)
    else:
        output.name_troubles("skipped", changes.unreachable)
        output.name_troubles("failed on", changes.failed)
        for image in missed:
            output.warn(f"{image} {lack} on {'any node' if cluster else 'this node; --cluster tries all'}")
    if missed or changes.failed:
        raise typer.Exit(output.FAILED)


def _print_holdings(holdings: Holdings, cluster: bool) -> None:
    rows = []
    for image in holdings.images:
        nodes = f"{image.nodes:,}" + (f" (+{image.partial_nodes:,} in part)" if image.partial_nodes else "")
        held = nodes if cluster else f"{100 * image.held // image.size if image.size else 100}%"
        rows.append((image.image, image.digest[:19], output.size(image.size), held, ", ".join(image.pins)))
    output.print_table(("IMAGE", "DIGEST", "SIZE", "NODES" if cluster else "HELD", "PINNED BY"), rows)
    where = output.counted(holdings.nodes, "node") if cluster else "this node"
    output.say(f"{output.size(holdings.used)} of {output.size(holdings.limit)} used on {where}")
    output.name_troubles("skipped", holdings.unreachable)
    output.name_troubles("failed on", holdings.failed)
