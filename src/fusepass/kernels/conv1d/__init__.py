"""A padded, grouped convolution over time, with a bias and SiLU.

    y[b, d, t] = silu(bias[d] + Σi Σk weight[d, i, k] · x[b, group(d) · I + i, t + k · dilation − left])

    x [B, C, L]    weight [D, I, K]    y [B, D, T]    x is zero outside 0 … L − 1

A program is a vector of lanes. Each lane holds one channel and a run of steps in registers, as a tuple with one
element for each step, so that a shift in time is only another index into the tuple. `runs` loads and stores those.
A stretch is the time that a program's lanes cover with one run each.

The unrolled runs multiply the zeros that stand for absent steps, and 0 · inf is NaN. Guarding each product took the
backward from 140 to 219 µs on an H200, so a program that meets an inf or a NaN is done again, one step at a time.
"""
