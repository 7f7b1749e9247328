"""Runs a compiled program. Nothing here imports the compiler."""
