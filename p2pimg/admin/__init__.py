"""Health, metrics, status and preheat."""
