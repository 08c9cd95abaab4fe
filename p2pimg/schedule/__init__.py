"""Who sends which chunk, and when to give up on a source. No I/O and no clock: start at `scheduler`."""
