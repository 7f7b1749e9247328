"""The only package that imports TensorRT. Free of PyTorch."""
