"""Gets a tag, manifest or blob from the store, peers or upstream, and decides who may read it."""
