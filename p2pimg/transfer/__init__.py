"""Drives one blob at a time: its lease, its origin, and the actions of its scheduler. Start at `transfer`."""
