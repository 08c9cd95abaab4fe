# Azure Kubernetes Service. Never run there; the tests pull with containerd on a copy of its settings.
#
# AKS does not let a pod remove a taint that a node pool has. For startupTaint.key, use a node initialization
# taint instead.
options:
  # Outbound NAT gives a node of a large pool as few as 32 ports.
  origin-node-connections: 4
# Virtual nodes have no runtime to configure.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: type, operator: NotIn, values: [virtual-kubelet]}
