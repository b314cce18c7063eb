"""The update with a, b and t in fp32, for data that fp16's range cannot hold.

Its kernels end at once unless a check of `ranges` has raised a flag. `layers` has the arithmetic. `forward` overwrites
the result, and all that is saved but a and b. `backward` makes those two again, and their layers' gradients.
"""
