"""A loaded model, and one call on it: prefix reuse, sampling, constraints, speculation and stopping."""
