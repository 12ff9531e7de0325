"""`Engine`, for Python code that has no event loop, and the C library over it."""
