"""Hands a compiled model to other runtimes: as a bare plan, or as a Triton model repository."""
