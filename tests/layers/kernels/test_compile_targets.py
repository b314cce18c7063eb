"""The kernels' optional parts build for sm_90, with the instructions that they are meant to have. No GPU is needed.

`test_chips.py` has the other chips, and every choice of tiles.
"""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers.offline import as_launched, launched_kernels, needs_of, recording
from helpers.sass import overwritten_operands
from helpers.support import BF16, FP16, FP32, rewritten
from helpers.trimul import operands

from fusepass.kernels.trimul import config
from fusepass.ops import _trimul, attention, conv1d, fused_gate_add_, fused_modulate_, segment_index, var_mean

pytestmark = pytest.mark.slow


@pytest.fixture
def build(tmp_path):
    """Launches do not run. `build()` compiles those since the last time, and gives the kernels by name."""

    def build():
        kernels = [(launch.name, as_launched(launch, 90)) for launch in launches]
        launches.clear()
        assert all(kernel.asm["cubin"] and needs_of(kernel).fit(90) for _, kernel in kernels)
        assert not [name for name, kernel in kernels if overwritten_operands(kernel, tmp_path)]
        return dict(kernels)

    with recording(90) as launches:
        yield build


def run(given, dtype, precision=None, train=False, **form):
    given = {name: t.cpu().requires_grad_(train and not name.endswith(("mask", "keep"))) for name, t in given.items()}
    with torch.enable_grad():
        result = _trimul.call(given, working=dtype, precision=precision, dtype=dtype, **form)
        if train:
            result.backward(torch.empty_like(result))


def test_training_at_fp32_accuracy_with_the_gate_first(build):
    run(operands(5, 128, 128, FP32, "first"), FP32, "highest", train=True, gate="first", incoming=True)
    assert set(build()) == launched_kernels("trimul") - {"fusepass_trimul_bmm_bwd_bf16", "fusepass_trimul_crop"}


def test_bf16_with_a_residual_and_nothing_optional(build):
    given = {
        name: tensor
        for name, tensor in operands(5, 128, 128, BF16).items()
        if name == "x" or ("weight" in name and "norm" not in name)
    }
    run(given | {"residual": given["x"]}, BF16, gate="last")
    assert set(build()) == {"fusepass_trimul_pack", "fusepass_trimul_in_fwd", "fusepass_trimul_out_fwd"}


def test_ragged_widths_and_two_masks(build):
    given = operands(5, 150, 72, FP32, "first")
    given["left_mask"], given["right_mask"] = given["mask"].bool(), given.pop("mask")
    run(given, FP32, "high", gate="first", select=True)
    assert set(build()) == {
        "fusepass_trimul_pack",
        "fusepass_trimul_in_fwd",
        "fusepass_trimul_out_fwd",
        "fusepass_trimul_fallback_fwd",
    }


def test_training_in_fp16_at_ragged_widths(build):
    given = operands(5, 150, 72, FP16)
    run(given | {"keep": given["x"][:, :1] > 0}, FP16, train=True, gate="last")
    assert set(build()) == launched_kernels("trimul") - {"fusepass_trimul_bmm_bwd_bf16", "fusepass_trimul_crop"}


def test_long_inputs(build, monkeypatch):
    monkeypatch.setattr(config, "LONG", 16)
    run(operands(17, 128, 128, BF16, "first"), BF16, gate="first")
    assert set(build()) == {"fusepass_trimul_pack", "fusepass_trimul_in_fwd", "fusepass_trimul_out_fwd"}


def test_the_back_alone_at_the_widest(build):
    given = operands(5, 16, 768, FP16)
    back = {"t": torch.zeros(2, 768, 5, 5), "logits": given["x"], "out_weight": given["out_weight"]}
    run(back, FP16, gate="last")
    assert set(build()) == {"fusepass_trimul_pack", "fusepass_trimul_out_fwd", "fusepass_trimul_fallback_fwd"}


def attend(queries, keys, dim, dtype, train=False, bias=(), **settings):
    q, k, v = (
        torch.empty(4, heads, length, dim, dtype=dtype) for heads, length in ((4, queries), (2, keys), (2, keys))
    )
    biases = [torch.empty(shape, dtype=dtype) for shape in bias]
    with torch.set_grad_enabled(train):
        result = attention(q, k, v, bias=[x.requires_grad_(train) for x in biases], **settings)
        if train:
            result.sum().backward()


def test_attention_with_everything_optional(build):
    attend(
        2000,
        1100,
        64,
        FP16,
        True,
        [(1, 2000, 1100), (4, 2000, 1100)],
        causal=True,
        softcap=3.0,
        dropout=0.1,
        sinks=torch.empty(4),
    )
    assert set(build()) == launched_kernels("attention") - {
        "fusepass_attention_combine",
        "fusepass_attention_mask_summary",
        "fusepass_attention_check_range",
    }


def test_decoding_and_split_fp16(build):
    attend(1, 2048, 128, BF16)
    attend(1024, 1024, 32, FP32)
    assert set(build()) == {"fusepass_attention_fwd", "fusepass_attention_combine", "fusepass_attention_check_range"}


def test_triangle_attention(build):
    attend(2048, 512, 32, BF16, bias=[(4, 1, 1, 512), (4, 2048, 512)])
    assert set(build()) == {"fusepass_attention_fwd"}


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("shape", [(4, 1, 1), (4, 200, 1)], ids=["a number", "a column"])
def test_attention_with_biases_that_broadcast_over_the_keys(build, shape, train):
    attend(200, 200, 64, BF16, train, [shape, shape])
    assert "fusepass_attention_fwd" in build()


def convolve(x, group=1, taps=4, **settings):
    weight, bias = torch.empty(x.shape[1], group, taps, dtype=x.dtype), torch.empty(x.shape[1], dtype=x.dtype)
    with torch.enable_grad():
        result = conv1d(*(t.requires_grad_() for t in (x, weight, bias)), padding="causal", **settings)
        result.backward(torch.empty_like(result))


@pytest.mark.parametrize(("channels_last", "vector"), [(True, r"ld\.global\.b32"), (False, r"ld\.global\.v4\.b32")])
def test_conv1d_loads_vectors(build, channels_last, vector):
    x = torch.empty(2, 256, 512, dtype=BF16)
    convolve(x.mT if channels_last else x, activation="silu")
    built = build()
    assert set(built) == launched_kernels("conv1d") - {"fusepass_conv1d_reorder"}
    forward = built["fusepass_conv1d_fwd"]
    assert re.search(vector, forward.asm["ptx"])
    assert forward.metadata.shared <= (0 if channels_last else 4 * forward.metadata.num_warps), "a flag for each warp"


def test_conv1d_with_ragged_groups_a_dilation_and_a_change_of_order(build):
    convolve(torch.empty(2, 15, 37), group=3, taps=1, dilation=3, channels_last=True)
    assert set(build()) == launched_kernels("conv1d")


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_dilated_conv1d_changes_its_order_in_whole_vectors(build, channels_last):
    x = torch.empty(2, 256, 512, dtype=BF16)
    convolve(x if channels_last else x.mT, dilation=2, channels_last=channels_last)
    accesses = re.findall(r"(?:ld|st)\.global(\S*)", build()["fusepass_conv1d_reorder"].asm["ptx"])
    assert set(accesses) == {".v4.b32"}


def test_conv1d_with_gates(build):
    def gated(packed, weight):
        b, c, x = packed.mT.chunk(3, 1)
        return c * F.conv1d(b * x, weight, padding=3, groups=256)[..., :-3]

    rewritten(gated)(torch.empty(2, 512, 768, dtype=BF16), torch.empty(256, 1, 4, dtype=BF16))
    built = build()
    assert set(built) == {"fusepass_conv1d_fwd"} and not built["fusepass_conv1d_fwd"].metadata.shared


def arithmetic(kernel):
    """The floating-point instructions, and the casts that round, without their modifiers and types."""
    names = re.findall(r"^\s*((?:fma|mad|mul|add|cvt\.rn)\S*\.b?f(?:16|32)\S*)", kernel.asm["ptx"], re.MULTILINE)
    assert all(".rn" in name for name in names), "without a rounding mode, ptxas may still fuse it"
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_no_fma_swallows_a_rounding_of_segments(build, dtype):
    x, table = torch.empty(259, 1024, dtype=dtype), torch.empty(9, 1024)
    fused_modulate_(x, table, table, segment_index(259, [(0, 19, 1), (19, 259, 4)], "cpu"))
    assert arithmetic(build()["fusepass_segments_fwd"]) - {"cvt"} == {"mul", "add"}

    def gate(x, update, table):
        return torch.cat([x[a:b] + table[row] * update[a:b] for a, b, row in [(0, 19, 1), (19, 259, 4)]])

    rewritten(gate)(x, x.clone(), table.to(dtype))
    assert arithmetic(build()["fusepass_segments_fwd"]) - {"cvt"} == {"mul", "add"}


def test_only_the_tables_of_segments_are_asked_to_stay_cached(build):
    x, table = torch.empty(259, 1024, dtype=BF16), torch.empty(9, 1024)
    fused_modulate_(x, table, table, segment_index(259, [(0, 19, 1), (19, 259, 4)], "cpu"))
    loads = set(re.findall(r"ld\.global(\S*)\.v4", build()["fusepass_segments_fwd"].asm["ptx"]))
    assert {("evict_last" in load, ".cg" in load) for load in loads} == {(True, False), (False, True)}


def test_addcmul_is_one_fma(build):
    x = torch.empty(259, 1024)
    fused_gate_add_(x, x.clone(), torch.empty(9, 1024), segment_index(259, [(0, 259, 4)], "cpu"))
    assert arithmetic(build()["fusepass_segments_fwd"]) == {"fma"}


@pytest.mark.parametrize(("width", "dtype"), [(5376, BF16), (16384, FP32)])
def test_segments_launch_every_kernel_and_load_vectors(build, width, dtype):
    def block(x, weight, scale, shift):
        y = F.layer_norm(x, x.shape[-1:], weight, weight)
        return torch.cat([part * (1 + scale[row]) + shift[row] for row, part in enumerate(y.chunk(8))])

    with torch.enable_grad():
        x, table = (torch.empty(rows, width, dtype=dtype, requires_grad=True) for rows in (64, 9))
        rewritten(block)(x, table[0], table, table).backward(torch.empty_like(x))
    built = build()
    assert set(built) == launched_kernels("segments")
    assert re.search(r"ld\.global\S*\.v4\.b32", built["fusepass_segments_fwd"].asm["ptx"])


@pytest.mark.parametrize(
    ("shape", "dim", "dtype"), [((2**20,), 0, FP32), ((2**14, 64), 0, BF16), ((64, 3, 33, 33), (0, 2, 3), FP16)]
)
def test_var_mean_launches_every_kernel(build, shape, dim, dtype):
    with torch.enable_grad():
        var_mean(torch.empty(shape, dtype=dtype, requires_grad=True), dim)[0].sum().backward()
    built = build()
    assert set(built) == launched_kernels("var_mean")
    assert not any(re.search(r"\b(atom|red)\.", kernel.asm["ptx"]) for kernel in built.values())


def test_attention_whose_mask_a_bias_may_lift(build, as_if_large):
    q, bias = torch.empty(4, 200, 64, dtype=BF16, requires_grad=True), torch.empty(200, dtype=BF16)
    with torch.enable_grad():
        result = attention(q, q, q, bias=[torch.empty(200, 200, dtype=BF16), bias])
        result.backward(torch.empty_like(result))
    kernels = build()
    assert {
        "fusepass_attention_fwd",
        "fusepass_attention_block_mask",
        "fusepass_attention_bwd_dq",
        "fusepass_attention_bwd_dkdv",
    } <= set(kernels)
    assert re.search(r"ld\.global\.[bu]8", kernels["fusepass_attention_fwd"].asm["ptx"])


@pytest.mark.parametrize("shape", [(64, 48), (3, 70000)], ids=["in one tile", "in splits"])
def test_the_second_walk_for_a_standard_deviation(build, shape):
    rewritten(lambda x: torch.std_mean(x, 1))(torch.empty(shape))
    assert "fusepass_var_mean_fwd" in build()


@pytest.mark.parametrize("dtype", [torch.bool, FP16])
def test_a_call_of_sdpa_with_a_dense_mask(build, dtype):
    q, mask = torch.empty(2, 8, 1500, 64, dtype=FP16), torch.empty(2, 1, 1500, 1500, dtype=dtype)
    rewritten(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask))(q, mask)
    assert {"fusepass_attention_mask_summary", "fusepass_attention_block_list", "fusepass_attention_fwd"} <= {*build()}
