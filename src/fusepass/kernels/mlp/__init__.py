"""Narrow linear layers after a norm, for x of shape [..., C] and z = norm(x):

    projections    y_i = z W_iᵀ + b_i
    mlp            h = act(z Wuᵀ + bu) · v        y = residual + keep · scale · (h Wdᵀ + bd)

v is a second layer of z, a tensor that is given, or 1. A token is one position on the leading axes. A tile of tokens
stays on chip while the weights stream past it from L2, so neither z nor h is written in the forward.

A wide MLP's products are too large for that. `wide` computes only its h.

    kernels        `pack` (the parameters), `forward` and `backward`; `hopper` has them in Gluon
    their parts    `tokens`, `norm`, `layers` and `activation`
    host code      `spec`, `config`, and the backward's `call`
"""
