# Talos Linux. Never run there; the tests pull with containerd on a copy of its settings.
#
# Talos enforces Pod Security, so create the namespace first: kubectl apply -f daemonset/namespace.yaml
containerd:
  hostsDir: /etc/cri/conf.d/hosts
  config: /etc/cri/containerd.toml
  # Talos sets discard_unpacked_layers, so containerd has no layers to seed from.
  root: ""
