apiVersion: v1
kind: Namespace
metadata:
  name: p2pimg
  labels:
    # The pods are not privileged, but the lower levels forbid host networking and host paths.
    pod-security.kubernetes.io/enforce: privileged
