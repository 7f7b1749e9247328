"""Runs a decoder. A `Room` is the memory for some sequences, and `Sequences` are generated in one."""
