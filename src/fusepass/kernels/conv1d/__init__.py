"""A padded, grouped convolution over time, with a bias and SiLU.

    y[b, d, t] = silu(bias[d] + Σi Σk weight[d, i, k] · x[b, group(d) · I + i, t + k · dilation − left])

    x [B, C, L]    weight [D, I, K]    y [B, D, T]    x is zero outside 0 … L − 1

A program is a vector of lanes. Each lane holds one channel and a run of steps in registers, as a tuple with one
element for each step, so that a shift in time is only another index into the tuple. `runs` moves such tuples from
and to memory, in any layout. `plan` chooses the lanes, and `forward` and `backward` hold a kernel and its launch.
`stepwise` has the parts of their slow paths for data that is not finite.
"""
