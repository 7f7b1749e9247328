"""Runs the transformer blocks of an engine on kernels that are written for them.

`reading` turns layers into `values`, `claims` cuts the engine around those, and `schedule` fuses them into
operations. `products`, `attention`, `rows` and `packing` write each operation as a Triton kernel.
"""
