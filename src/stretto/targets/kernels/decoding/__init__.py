"""Runs a causal transformer a few tokens at a time, with a cache that it writes in place.

The model is traced over whole sequences, with no cache. In it, attention is all that mixes tokens, so the rows of new
tokens need only the keys and values of the old ones. `decoder` finds those, `passes` writes the kernels for some number
of rows, and `definition` says in PyTorch what they compute.
"""
