"""Flash attention: softmax(steps(scale · Q Kᵀ)) V, in memory that is linear in the sequence.

    q [..., Lq, D]    k [..., Lk, D]    v [..., Lk, Dv]    out [..., Lq, Dv]

The leading axes are the outer ones. There may be any number, and K and V may be shared along some: grouped heads.
The steps are biases, masks, tensor scales and soft caps, applied in order to one tile of scores at a time. An aux
tensor is any operand but q, k and v: a step's tensor, the sinks, or dropout's random numbers.

Start with `forward` and `backward`, which have the launches. The first has its kernels too, and the second's are in
`backward_kernels`. On the host, `call` binds a `spec` to its tensors, `config` has the tuned numbers, and `launch`
makes one kernel's config and arguments from both. On the device, `tiles` loads and multiplies, `scores` applies
the steps, and `key_loop` orders the blocks.
"""
