"""Having the node's runtime pull and unpack an image, for `preheat --unpack`."""
