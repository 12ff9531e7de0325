"""Prism's options. Each is declared once, with its type, limits, default and documentation.

A set of options is a `TypedDict`, which is what an editor shows for a signature's keywords. Its *config* is the struct
that is made from it, and holds the checked values with every default filled in. The front ends make their flags and
fields from the same declarations, and `docs/options.md` is written from them.
"""
