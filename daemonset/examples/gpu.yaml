# GPU nodes that start large images and download model weights. Add your platform's file with a second --values.
fastUnpack:
  enabled: true
# Give pods HF_ENDPOINT=http://p2pimg-pods.p2pimg.svc:5055/hf. docs/models.md has such a pod.
podListener:
  enabled: true
dataDir: /mnt/nvme/p2pimg
options:
  # Models share the cache with images.
  cache-size: 500GiB
