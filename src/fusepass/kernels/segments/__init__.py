"""A scale, a shift and a gate that differ from one segment of rows to the next.

    y[b, s, h] = (norm(x)[b, s, h] · scale[b, i, h] + addend[b, s, h]) + shift[b, i, h],    i = the table row of (b, s)

    x, addend, y [B, S, H]    scale, shift [B, T, H]

`spec.py` has the roundings between these operations. The forward is launched without fp fusion: the compiler
would otherwise fold a product, its rounding and the sum into one fma.

A program holds a tile of rows as a tuple of chunks of columns, since H is seldom a power of two. `rows` loads and
normalises them. `bounds` is the way in: it decides how many launches the segments of a call need.
"""
