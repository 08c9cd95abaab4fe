"""Released names that have moved or are no longer used. The daemon imports none of this."""
