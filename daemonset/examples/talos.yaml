# Talos Linux. UNTESTED: rendered and validated, never run there.
#
# Talos enforces Pod Security, so create the namespace first: kubectl apply -f daemonset/namespace.yaml
containerd:
  hostsDir: /etc/cri/conf.d/hosts
  config: /etc/cri/conf.d/cri.toml
