"""The faults of TensorRT that Stretto works around."""
