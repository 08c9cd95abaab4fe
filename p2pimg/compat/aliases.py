"""Where released modules and names are today. Whoever moves one adds a row, and nothing else.

A module that has moved. The old path gives the very same module object:

    "p2pimg.old": "p2pimg.new",

A module that was split. Each name comes from the first of the new modules that has it:

    "p2pimg.old": ("p2pimg.first", "p2pimg.second"),

Those two forms also serve when the old path still exists, as a smaller module or as a package. Names that
it no longer has are then looked for in the new modules:

    "p2pimg.old": ("p2pimg.old.jobs", "p2pimg.old.messages"),

One name that has moved or was renamed, whether or not its old module still exists. Such a row goes before
the row for its module:

    "p2pimg.old:Name": "p2pimg.new:BetterName",
    "p2pimg.old:Other": "p2pimg.new",
"""

MOVED: dict[str, str | tuple[str, ...]] = {
    # admin
    # cli
    # cluster
    # mirror
    # oci
    # pull
    # runtime
    # store
    # swarm
    # upstream
}
