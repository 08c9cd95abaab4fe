# Nodes that run CRI-O. Never run on such a cluster; the tests pull with podman and skopeo, which share its code.
#
# CRI-O reads registries.conf.d only when it starts or gets SIGHUP, and the pod can't send that. Set
# `auto_reload_registries = true` under [crio.image], or run `systemctl reload crio` on each node after you
# install, bypass or uninstall p2pimg.
containerd: {hostsDir: "", root: "", config: ""}
crio:
  containersDir: /etc/containers
# With SELinux enforcing, this is what lets the pods write to the node's folders.
securityContext:
  seLinuxOptions: {type: spc_t}
# OpenShift on bare metal runs Ironic on ports 5050 and 5051 of its control plane nodes. There, use others:
# ports: {mirror: 5070, peer: 5071}
