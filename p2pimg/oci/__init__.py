"""References, digests, manifests and chunk lists. No I/O."""
