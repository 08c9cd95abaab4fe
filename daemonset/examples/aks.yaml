# Azure Kubernetes Service. UNTESTED: rendered and validated, never run there.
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
