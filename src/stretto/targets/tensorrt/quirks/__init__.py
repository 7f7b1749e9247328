"""The faults of TensorRT that Stretto works around. `table` lists them all."""
