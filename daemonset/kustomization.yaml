apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - p2pimg.yaml
images:
  - name: p2pimg
    # Where you pushed the image that the Dockerfile builds.
    newName: registry.example.com/p2pimg
