"""The kernels in Gluon, for Hopper. They take the same packed parameters and workspace as the portable ones.

Each is persistent and warp-specialised. A producer warp copies the weights, a chunk of rows at a time, into shared
memory. Two consumer warpgroups have their own tokens, so that one's activation runs beside the other's products.
"""
