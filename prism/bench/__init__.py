"""Measure a model's speed on this machine, through the public interface."""
