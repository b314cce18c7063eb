"""Flash attention: softmax(steps(scale · Q Kᵀ)) V, in memory that is linear in the sequence.

    q [..., Lq, D]    k [..., Lk, D]    v [..., Lk, Dv]    out [..., Lq, Dv]

The leading axes are the outer ones. There may be any number, and K and V may be shared along some: grouped heads.
The steps are biases, masks, tensor scales and soft caps, applied in order to one tile of scores at a time.

`problem` holds one call, in the terms of `fusepass.kernels.attention.spec`. `launch`, `skipping` and `tuning` plan each
launch, and `forward` and `backward` string those together. The other modules hold the kernels.
"""
