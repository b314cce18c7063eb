"""The triangle multiplicative update, for x of shape [B, N, N, C] and hidden width H:

    z = LN(x)        a = mask · σ(z Wga) · (z Wa), b likewise
    t_ij = Σk a_ik b_jk (outgoing) or Σk a_ki b_kj (incoming)
    out = (LN(t) · σ(z Wg)) Wo (gate first) or (LN(t) Wo) · σ(z Wg) (gate last), plus a residual

A token is a pair (i, j), and a plane is one channel of all the tokens, padded to [pitch, pitch].

    host side    `forward` and `backward` launch the kernels, by the rules in `config`
    kernels      `pack` (weights and masks), `in_proj` (a and b), `bmm` (t), `out_proj`, `layer_norm_bwd`
    their parts  `tiles`, `layer_norm`, `mma`, `logits`, and `range_checks`, on which `fallback` computes again in fp32
"""
