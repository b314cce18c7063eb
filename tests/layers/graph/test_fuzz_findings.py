"""Programs that the fuzzer has failed on."""

import pytest
import torch
from fuzz.oracle import check
from fuzz.program import Program

FINDINGS = {
    "a library op overwrites a table": Program(
        pattern="segments",
        sizes="L=4 C=4 T=4",
        inputs="x: L C; shift: T C; scale: T C; index: L | index",
        body="""
            y = shift[index] + (scale[index] + 1.0) * x
            negate_(scale)
            return y
            """,
        gradients="plain",
        edit="write",
    ),
    "a library op overwrites a table, through inductor": Program(
        pattern="segments",
        sizes="B=2 L=11 C=6 T=5",
        inputs="x: B L C; shift: T C; scale: T C; w: C; index: L | index",
        body="""
            y = shift[index] + F.rms_norm(x, [C], w, 0.01) * (1 + scale[index])
            negate_(shift)
            return y
            """,
        gradients="plain",
        modes="inductor",
        edit="write",
    ),
    "a library op overwrites a view of a bias": Program(
        pattern="conv1d",
        sizes="B=4 L=4 C=4",
        inputs="x: B C L; w: C 1 3; bias: C",
        body="""
            column = bias[:, None]
            y = F.silu(column + F.conv1d(x, w, groups=C, padding="same"))
            negate_(column)
            return y.transpose(1, 2)
            """,
        gradients="plain",
        edit="write",
    ),
    "a library op overwrites an input that shares x's memory": Program(
        pattern="var_mean",
        sizes="B=4 L=4",
        inputs="x: B L; twin: x | twin",
        body="""
            x = x.float()
            m, s = x.mean(1), x.std(1)
            negate_(twin)
            return s, m
            """,
        dtype="bfloat16",
        gradients="plain",
        edit="write",
    ),
    "an operand is given other data": Program(
        pattern="attention",
        sizes="L=6",
        inputs="q: L L; k: L L; v: L L; bias: L L | fraction",
        body="""
            y = (q @ k.mT + bias).softmax(-1) @ v
            bias.data = bias.data * 2
            return y
            """,
        gradients="plain",
        edit="write",
    ),
    "the only input is given other data first": Program(
        pattern="var_mean",
        sizes="B=3 L=7",
        inputs="x: B L",
        body="""
            x.data = x.data.neg()
            return x.T.var(0), x.T.mean(0)
            """,
        gradients="plain",
        edit="write",
    ),
    "one key is allowed, so most gradients are zero": Program(
        pattern="attention",
        sizes="B=4 Q=1 K=4 D=4",
        inputs="q: B B Q D; k: B B K D | repeated; v: B B K D",
        body="""
            s = (q * 0.4 @ k.mT).masked_fill(torch.ones(Q, K, dtype=torch.bool, device=q.device).triu(1), -math.inf)
            return s.softmax(-1) @ v
            """,
        gradients="plain",
        edit="size",
    ),
    "one segment's vector repeats a number": Program(
        pattern="segments",
        sizes="L=11 C=6 T=5",
        inputs="x: L C; u: L C; scale: T C",
        body="""
            x = x.clone()
            x[:3].addcmul_(u[:3], 1 + scale[0, :1].expand(C))
            x[3:].addcmul_(u[3:], 1 + scale[3])
            return x
            """,
        gradients="plain",
        edit="permutation",
    ),
    "one segment's vector is an input of stride 0": Program(
        pattern="segments",
        sizes="L=11 C=6",
        inputs="x: L C; shift: C; first: C | repeated; second: C | spaced",
        body="return torch.cat([x[:1] * (1 + first) + shift, x[1:] * (1 + second) + shift])",
        gradients="plain",
        edit="permutation",
    ),
    "a result is cast to integers": Program(
        pattern="conv1d",
        sizes="B=2 C=6 L=11",
        inputs="x: B C L; w: C 1 3; bias: C",
        body="return F.conv1d(x, w, bias, groups=C).mT.int().contiguous()",
        modes="autocast",
        edit="dtype",
    ),
    "an operand is of a subclass": Program(
        pattern="attention",
        sizes="L=7 C=4",
        inputs="q: L C; k: L C; v: L C | subclass",
        body="return (q @ k.mT).softmax(-1) @ v",
        edit="opaque",
    ),
}


@pytest.mark.parametrize("name", FINDINGS)
@pytest.mark.slow
def test_it_is_right_and_its_site_is_seen(name):
    report = check(FINDINGS[name])
    uncompiled = "data first" in name and torch.__version__ < "2.14"
    assert report.fused or report.declined or uncompiled
