"""The layer graph and its size expressions. Free of PyTorch, so the build process starts fast."""
