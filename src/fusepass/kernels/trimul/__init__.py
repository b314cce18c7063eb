"""The triangle multiplicative update, for x of shape [B, N, N, C] and hidden width H:

    z = LN(x)        a = mask · σ(z Wga) · (z Wa), b likewise
    t_ij = Σk a_ik b_jk (outgoing) or Σk a_ki b_kj (incoming)
    out = (LN(t) · σ(z Wg)) Wo (gate first) or (LN(t) Wo) · σ(z Wg) (gate last), plus a residual

One file a stage: `pack` (weights and masks), `project` (a and b), `contract` (t) and `output`. `plan` holds the launch
rules, `layout` the shapes of what is allocated, and `forward` joins the stages. `backward` has stages of its own.
`ranges` checks that fp16 held the data, and `fallback` computes it again in fp32 where it did not.
"""
