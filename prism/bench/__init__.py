"""Measure a model's speed on this machine, and the limit that its memory sets."""
