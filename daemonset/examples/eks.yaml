# Amazon EKS with Amazon Linux 2023. UNTESTED: rendered and validated, never run there.
#
# The node security group must allow TCP 5051 and 5052 from itself.
# Bottlerocket's hosts folder can't be edited: see docs/kubernetes.md.
containerd:
  # EKS images set discard_unpacked_layers, so containerd has no layers to seed from.
  root: ""
# Register nodes with this taint: startupTaints in a Karpenter NodePool.
startupTaint:
  key: startup-taint.cluster-autoscaler.kubernetes.io/p2pimg
