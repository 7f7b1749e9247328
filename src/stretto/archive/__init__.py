"""What outlives a process: the saved file, and the cache of plans and kernels."""
