"""Float32 on Hopper, without steps: the `forward` and the `backward` in split-fp16.

Their `pipe` has one more stop than the other kernels': a splitter warpgroup turns each block into its fp16 halves.
"""
