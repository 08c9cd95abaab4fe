"""The transfer core of release 0.1.0, for programs that were written against it. The daemon uses none."""
