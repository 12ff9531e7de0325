"""Replicas on Ray Serve, behind the same HTTP application. This needs the `ray` extra."""
