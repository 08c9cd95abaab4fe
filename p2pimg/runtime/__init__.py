"""Container runtimes: their configuration and their clients."""
