"""One turn: prefix reuse, sampling and stopping."""
