"""Tries TensorRT itself on this GPU: the recorded cases of single layers, and the examples of its known faults."""
