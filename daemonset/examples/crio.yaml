# Nodes that run CRI-O. UNTESTED on a cluster; the file that it writes is tested with podman.
containerd: {hostsDir: "", root: "", config: ""}
crio:
  containersDir: /etc/containers
# With SELinux enforcing, this is what lets the pods write to the node's folders.
securityContext:
  seLinuxOptions: {type: spc_t}
