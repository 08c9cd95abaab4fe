"""Real parts for tests and benchmarks: hosts, a registry, containerd, daemons and a client.

Everything is synchronous, and whatever starts something is a context manager that ends it again.
docs/development.md has an example.
"""
