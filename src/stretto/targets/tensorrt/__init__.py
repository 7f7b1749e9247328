"""The TensorRT target: converters, the layer graph, padding, building and running engines."""
