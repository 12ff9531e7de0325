"""Arithmetic: a forward pass as a plan, and the devices that run one."""
