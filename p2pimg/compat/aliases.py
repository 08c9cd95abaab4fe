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
    "p2pimg.admin.bare_checkup": "p2pimg.admin.doctor.bare_checkup",
    "p2pimg.admin.checkup": "p2pimg.admin.doctor.checkup",
    "p2pimg.admin.checkup_messages": "p2pimg.admin.doctor.messages",
    "p2pimg.admin.housekeeping": "p2pimg.admin.cache.housekeeping",
    "p2pimg.admin.import_messages": "p2pimg.admin.importing.messages",
    "p2pimg.admin.import_upload": "p2pimg.admin.importing.upload",
    "p2pimg.admin.imports": "p2pimg.admin.importing.imports",
    "p2pimg.admin.inventory": "p2pimg.admin.cache.inventory",
    "p2pimg.admin.keep_warm": "p2pimg.admin.preheat.keep_warm",
    "p2pimg.admin.observer": "p2pimg.admin.status.observer",
    "p2pimg.admin.page": "p2pimg.admin.status.page",
    "p2pimg.admin.peer_checks": "p2pimg.admin.doctor.peer_checks",
    "p2pimg.admin.plans": "p2pimg.admin.preheat.plans",
    "p2pimg.admin.preheat": "p2pimg.admin.preheat.preheater",
    "p2pimg.admin.reports": "p2pimg.admin.status.reports",
    "p2pimg.admin.status": "p2pimg.admin.status.overview",
    "p2pimg.admin.summary": "p2pimg.admin.status.summary",
    "p2pimg.admin.upstream_checks": "p2pimg.admin.doctor.upstream_checks",
    "p2pimg.admin.warmer": "p2pimg.admin.preheat.warmer",
    # cli
    # cluster
    # mirror
    # oci
    # pull
    "p2pimg.pull.chain": "p2pimg.compat.pull.chain",
    "p2pimg.pull.direct": "p2pimg.compat.pull.direct",
    "p2pimg.pull.duties": "p2pimg.compat.pull.duties",
    "p2pimg.pull.exchange": "p2pimg.compat.pull.exchange",
    "p2pimg.pull.grants": "p2pimg.compat.pull.grants",
    "p2pimg.pull.lease": "p2pimg.compat.pull.lease",
    "p2pimg.pull.neighbour": "p2pimg.compat.pull.neighbour",
    "p2pimg.pull.neighbourhood": "p2pimg.compat.pull.neighbourhood",
    "p2pimg.pull.passing": "p2pimg.compat.pull.passing",
    "p2pimg.pull.reader": "p2pimg.compat.pull.reader",
    "p2pimg.pull.relay": "p2pimg.compat.pull.relay",
    "p2pimg.pull.remedies": "p2pimg.compat.pull.remedies",
    "p2pimg.pull.seeker": "p2pimg.compat.pull.seeker",
    "p2pimg.pull.share": "p2pimg.compat.pull.share",
    "p2pimg.pull.sources": "p2pimg.compat.pull.sources",
    "p2pimg.pull.stock": "p2pimg.compat.pull.stock",
    "p2pimg.pull.suspects": "p2pimg.compat.pull.suspects",
    "p2pimg.pull.habits": "p2pimg.transfer.throttle_probe",
    "p2pimg.transfer.throttle_probe:Habits": "p2pimg.transfer.throttle_probe:ThrottleProbe",
    "p2pimg.pull.knowledge": "p2pimg.pull.fact_cache",
    "p2pimg.pull.fact_cache:Knowledge": "p2pimg.pull.fact_cache:FactCache",
    "p2pimg.pull.shares": "p2pimg.transfer.transfers",
    "p2pimg.transfer.transfers:MAX_SHARES": "p2pimg.transfer.transfers:MAX_TRANSFERS",
    "p2pimg.transfer.transfers:Shares": "p2pimg.transfer.transfers:Transfers",
    "p2pimg.pull.turns": "p2pimg.transfer.turns",
    "p2pimg.pull.parts": "p2pimg.transfer.parts",
    "p2pimg.pull.permits": "p2pimg.transfer.permits",
    "p2pimg.pull.tasks": "p2pimg.transfer.tasks",
    "p2pimg.pull.traffic": "p2pimg.transfer.traffic",
    # runtime
    "p2pimg.runtime.archive_files": "p2pimg.runtime.archives.archive_files",
    "p2pimg.runtime.archive_images": "p2pimg.runtime.archives.archive_images",
    "p2pimg.runtime.containerd_checks": "p2pimg.runtime.containerd.checks",
    "p2pimg.runtime.containerd_config": "p2pimg.runtime.containerd.config",
    "p2pimg.runtime.cri": "p2pimg.runtime.pulling.cri",
    "p2pimg.runtime.daemon_json": "p2pimg.runtime.docker.daemon_json",
    "p2pimg.runtime.docker_engine": "p2pimg.runtime.archives.docker_engine",
    "p2pimg.runtime.docker_pull": "p2pimg.runtime.pulling.docker_pull",
    "p2pimg.runtime.hosts_dir": "p2pimg.runtime.containerd.hosts_dir",
    "p2pimg.runtime.hosts_file": "p2pimg.runtime.containerd.hosts_file",
    "p2pimg.runtime.kubernetes_api": "p2pimg.runtime.kubernetes.api",
    "p2pimg.runtime.node_setup": "p2pimg.runtime.kubernetes.node_setup",
    "p2pimg.runtime.registries_conf": "p2pimg.runtime.crio.registries_conf",
    "p2pimg.runtime.rollout": "p2pimg.runtime.kubernetes.rollout",
    "p2pimg.runtime.taint": "p2pimg.runtime.kubernetes.taint",
    "p2pimg.runtime.unpack": "p2pimg.runtime.pulling.unpack",
    # store
    # swarm
    # upstream
}
