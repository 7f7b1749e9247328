"""Holds Stretto to eager PyTorch on the samples of PyTorch's own OpInfo database."""
