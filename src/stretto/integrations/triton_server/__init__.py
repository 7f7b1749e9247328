"""Exports for NVIDIA's Triton Inference Server."""
