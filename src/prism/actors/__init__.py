"""The supervisor and its sessions, which live in the host."""
