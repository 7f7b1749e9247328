"""The target for what is left: ops that PyTorch runs itself."""
