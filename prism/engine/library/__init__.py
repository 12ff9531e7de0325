"""The C library: its header, its functions, and how it is built."""
