"""Prism for hosts that are not async Python: the JSON Lines workers, the blocking engine and the C library."""
