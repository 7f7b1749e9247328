"""Turn a framework's model into ATen graphs. Nothing here knows of TensorRT."""
