"""Rewrites of the ATen graph. Each keeps the graph's inputs and the types of its outputs."""
