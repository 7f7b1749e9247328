"""The import path that exported Triton repositories hold."""
