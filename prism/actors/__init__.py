"""The supervisor and its sessions, which live in the host."""

import sys

if sys.platform == "win32":
    raise ImportError("Prism needs fork, which Windows lacks: run it under WSL")
