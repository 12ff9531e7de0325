"""Plans on the CPU: vector kernels and the thread team."""
