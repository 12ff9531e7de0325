"""Plans on an NVIDIA GPU. LLVM turns the kernels into PTX, so the driver is all that has to be installed."""
