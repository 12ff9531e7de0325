"""Files to tensors: GGUF, block formats, conversion and the hub."""
