"""Docker Engine's settings."""
