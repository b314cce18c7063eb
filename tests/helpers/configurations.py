"""Groups a sweep's launches by configuration: a kernel with its tiles, warps, stages, register limit and arithmetic.

Launches of one configuration still differ, in their widths, biases or taps. A demand is a tuple that orders them by
how much they ask of the chip. Where no one order will do, a kernel has several measures.
"""

import functools
from typing import NamedTuple

import torch

from fusepass.kernels.attention import tuning
from helpers.offline import Launch, recording
from helpers.sweeps import SWEEPS


class Leader(NamedTuple):
    demand: tuple
    launch: Launch


def _picked(constant, *names):
    return {name: getattr(constant, name) for name in names}


def _attention(launch):
    """The widest heads come closest to the rule's estimate, since it overstates what a bias takes."""
    plan, width = launch.P, tuning.padded(launch.P.dim)
    tiled = [step.side for step in plan.steps.items if step.side.along_queries and step.side.along_keys]
    reads_sides = launch.name != "fusepass_attention_split_fp16"
    tile_bytes = sum(launch.tensors[s.index].meta.element_size() for s in tiled) if reads_sides else 0
    arithmetic = "split_fp16" if plan.split_fp16 else "fp32" if plan.parts > 1 else "half"
    work = tuning.Work(launch.name, arithmetic, plan.parts, width, tile_bytes, queries=0, keys=0, light=False)
    estimate = tuning._shared_bytes(work, tuning.Tiles(plan.block_q, plan.block_k, 0, plan.stages, heads=plan.heads))
    loops = plan.has_clear + plan.has_edges + plan.strands
    demands = (width, estimate, loops), (estimate, width), (plan.unshifted, plan.dropout, width, estimate)
    return _picked(plan, "parts", "split_fp16", "block_q", "block_k", "stages", "heads"), *demands


def _normalizing(launch, summed, tokens):
    """For the trimul kernels that keep a whole normalised tile on the chip."""
    plan = launch.P
    demand = summed.padded, plan.gate_from == "recomputed", plan.plain_parts, plan.dim.padded + plan.hidden.padded
    return {"parts": plan.parts, "tokens": tokens, "chunk": summed.chunk}, demand


def _pack(launch):
    plan = launch.P
    return _picked(plan, "parts", "pack_channels"), (plan.dim.block + plan.hidden.block, launch.plain is not None)


def _layer_norm_bwd(launch):
    tiles = _picked(launch.S, "to_input", "tokens", "chunk", "depth")
    return tiles | {"parts": launch.P.plain_parts}, (launch.S.padded, launch.P.gate == "first")


def _wgrad(launch):
    return _picked(launch.S, "parts", "tile_rows", "tile_columns", "depth"), (len(launch.gradients), launch.S.padded)


def _bmm_bwd(launch):
    tiles = _picked(launch, "OF_LEFT", "INCOMING", "PARTS", "ROWS", "COLUMNS", "DEPTH")
    return tiles | {"in_fp32": launch.table is not None}, ()


def _conv1d(launch):
    plan, lanes = launch.P, launch.P.channel_lanes * launch.P.time_lanes
    demand = launch.x[0].meta.element_size(), plan.taps, lanes * plan.steps, launch.X.tile, plan.inputs
    return _picked(plan, "steps", "along_time") | {"lanes": lanes, "tile": launch.X.tile}, demand


def _segments(launch):
    plan = launch.P
    demand = launch.x[0].meta.element_size(), launch.F.norm, (plan.stages - 1) * plan.width, plan.width
    return _picked(plan, "rows", "columns", "chunks", "stages"), demand


def _var_mean(launch):
    plan = launch.P
    demand = plan.stages * plan.unroll * plan.kept * plan.reduced * launch.x.meta.element_size(), not plan.once
    return _picked(plan, "rows", "kept", "reduced", "unroll", "stages"), demand


def _by_constants(launch):
    """For a kernel that takes its tiles as plain numbers."""
    pairs = zip(launch.kernel.params, launch.args, strict=True)
    return {parameter.name: arg for parameter, arg in pairs if parameter.is_constexpr and isinstance(arg, int)}, ()


# Each gives what sets the configuration apart, and then the launch's demand by each measure.
_DESCRIPTIONS = {
    **dict.fromkeys(
        (
            "fusepass_attention_fwd",
            "fusepass_attention_bwd_dq",
            "fusepass_attention_bwd_dkdv",
            "fusepass_attention_bwd_dbias",
            "fusepass_attention_split_fp16",
        ),
        _attention,
    ),
    "fusepass_attention_block_mask": lambda launch: (_picked(launch.P, "block_q", "block_k"), (launch.P.steps.count,)),
    "fusepass_attention_block_list": _by_constants,
    "fusepass_attention_transpose_bias": _by_constants,
    "fusepass_attention_combine": lambda launch: ({"splits": launch.LENGTH}, (launch.P.value_dim,)),
    "fusepass_trimul_pack": _pack,
    "fusepass_trimul_in_fwd": lambda launch: _normalizing(launch, launch.P.dim, launch.P.project_tokens),
    "fusepass_trimul_out_fwd": lambda launch: _normalizing(launch, launch.P.hidden, launch.P.output_tokens),
    "fusepass_trimul_out_gate_bwd": lambda launch: _normalizing(launch, launch.P.hidden, launch.TOKENS),
    "fusepass_trimul_in_gate_bwd": lambda launch: _normalizing(launch, launch.P.dim, launch.TOKENS),
    "fusepass_trimul_fallback_fwd": lambda launch: _normalizing(launch, launch.P.dim, None),
    "fusepass_trimul_fallback_in": lambda launch: _normalizing(launch, launch.P.dim, None),
    "fusepass_trimul_fallback_in_gate_bwd": lambda launch: _normalizing(launch, launch.P.dim, None),
    "fusepass_trimul_layer_norm_bwd": _layer_norm_bwd,
    "fusepass_trimul_wgrad": _wgrad,
    "fusepass_trimul_crop": lambda launch: ({}, (launch.P.scaled,)),
    "fusepass_trimul_bmm_bwd": _bmm_bwd,
    **dict.fromkeys(
        ("fusepass_trimul_bmm_fwd", "fusepass_trimul_bmm_bwd_bf16", "fusepass_trimul_wgrad_reduce"), _by_constants
    ),
    **dict.fromkeys(("fusepass_conv1d_fwd", "fusepass_conv1d_bwd"), _conv1d),
    "fusepass_conv1d_bwd_nonfinite": lambda launch: (_picked(launch.P, "along_time", "time_lanes"), (launch.P.inputs,)),
    "fusepass_conv1d_wgrad_reduce": _by_constants,
    **dict.fromkeys(("fusepass_segments_fwd", "fusepass_segments_bwd"), _segments),
    "fusepass_segments_wgrad_reduce": lambda launch: ({}, (launch.WIDTH,)),
    **dict.fromkeys(("fusepass_var_mean_fwd", "fusepass_var_mean_bwd"), _var_mean),
    "fusepass_var_mean_combine": _by_constants,
}


def record(sweep, chip):
    with recording(chip) as launches, torch.no_grad():
        SWEEPS[sweep]()
    return launches


@functools.cache
def _survey(sweep, chip):
    firsts, leaders = {}, {}
    for launch in record(sweep, chip):
        firsts.setdefault(launch.name, launch)
        traits, *demands = _DESCRIPTIONS[launch.name](launch)
        traits |= {name: launch.options.get(name) for name in ("num_warps", "num_stages", "maxnreg")}
        name = " ".join([launch.name, *(f"{key}={value}" for key, value in traits.items() if value is not None)])
        for measure, demand in enumerate(demands):
            if (name, measure) not in leaders or demand > leaders[name, measure].demand:
                leaders[name, measure] = Leader(demand, launch)
    return firsts, leaders


def first_launch(pattern, kernel, chip):
    firsts = (_survey(sweep, chip)[0] for sweep in SWEEPS if sweep.startswith(pattern))
    return next(launches[kernel] for launches in firsts if kernel in launches)


def by_every_measure(sweep, chip):
    """The most demanding launches, by their configuration's name and the measure's number."""
    return {key: leader.launch for key, leader in _survey(sweep, chip)[1].items()}


def every_configuration(sweep, chip):
    return {key: launch for key, launch in by_every_measure(sweep, chip).items() if key[1] == 0}


def heaviest_configurations(sweep, chip):
    """Those that no other of the same kernel outdoes."""
    leaders, most = _survey(sweep, chip)[1], {}
    launches = every_configuration(sweep, chip)
    for key, launch in launches.items():
        most[launch.name] = max(most.get(launch.name, ()), leaders[key].demand)
    return {key: launch for key, launch in launches.items() if leaders[key].demand == most[launch.name]}
