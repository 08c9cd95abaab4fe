# GKE Standard. UNTESTED: rendered and validated, never run there. Autopilot allows no such DaemonSet.
#
# Run `p2pimg doctor` after installing: if containerd's config_path is empty, the node pool's
# configuration must set it before any mirror takes effect.
priorityQuota: true
options:
  # Cloud NAT gives a node 64 ports by default.
  origin-node-connections: 4
