"""Verified bytes on disk, eviction, and containerd's content."""
