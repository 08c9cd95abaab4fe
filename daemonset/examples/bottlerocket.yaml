# Bottlerocket. Never run there; the tests pull with containerd on a copy of its settings.
#
# Its containerd settings can't be edited from a pod. Name the mirror in the node's user data instead, in front
# of any mirrors that you have, and do the same in each entry that you have for one registry:
#
#   [[settings.container-registry.mirrors]]
#   registry = "*"
#   endpoint = ["http://127.0.0.1:5050"]
containerd:
  hostsDir: ""
