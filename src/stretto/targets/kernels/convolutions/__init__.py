"""Runs a convolutional network of fixed shapes on kernels that are written for it, with the channels last.

`reading` turns layers into values, `fusing` groups those into operations, and `claims` cuts the engine around them.
`products` and `pixels` write each operation as a Triton kernel, and `network` lists their launches.
"""
