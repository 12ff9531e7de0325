"""A file for each architecture, over shared layers."""
