"""A cluster on loopback, with a registry of its own."""
