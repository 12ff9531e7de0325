"""What runs in child processes: the fetcher, the loader and the inference actor."""
