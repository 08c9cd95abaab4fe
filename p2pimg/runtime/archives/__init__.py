"""Reading images from archives, OCI layouts and Docker Engine, for `p2pimg import`."""
