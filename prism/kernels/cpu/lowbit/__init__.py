"""Products with one-bit, ternary and two-bit weights, by table look-up.

A table holds every sum that a few weights can make of a few activations, so that one look-up replaces that many
multiplications. Activations are rounded to integers once, and all sums within a group are exact. Kernels whose tables
differ in size therefore give the same bits.
"""
