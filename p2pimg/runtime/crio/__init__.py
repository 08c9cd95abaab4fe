"""CRI-O and podman, which share the files in /etc/containers."""
