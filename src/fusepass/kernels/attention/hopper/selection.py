"""Which Gluon kernel can take a call, by its steps and its layouts. `config.py` says whether that pays."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusepass.kernels.attention.block_mask import Skipping
from fusepass.kernels.attention.call import Axes, BackwardTensors, Call, Results, View
from fusepass.kernels.attention.hopper import config as hopper_config
from fusepass.kernels.attention.hopper.config import TABLE, Work, kind_of
from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.spec import acts_as_minus_infinity

_LONGEST_STRIDE = 1 << 38  # a descriptor has 40 bits for one, in bytes
_MOST_ROWS = 1 << 30  # in all matrices together, so that tiles can be counted in 32 bits
_KEY_BIAS_TYPES = torch.bfloat16, torch.float32


def for_forward(call: Call, results: Results, saves: bool = False) -> Launch | None:
    """The forward's launch in half precision, or None if it cannot run."""
    if call.step_tensors and not _has_boolean_mask(call):
        return None
    kind = "listed" if call.step_tensors else kind_of(call.dtype, saves)
    return _select(call, kind, (call.k, call.v, results.out, results.saved_out), [results.stats], saves=saves)


def for_split_fp16(call: Call, results: Results, saves: bool) -> Launch | None:
    """The forward's launch in float32, or None if it cannot run."""
    return _select(call, "split_fp16", (call.k, call.v, results.out, results.saved_out), [results.stats], saves=saves)


def for_triangle(call: Call, results: Results, saves: bool) -> Launch | None:
    """The launch of the forward with a pair bias, or None if it cannot run."""
    dense = call.k, call.v, results.out, results.saved_out
    kind = "saving_triangle" if saves and call.spec.saves_copy else "triangle"
    return _select(call, kind, dense, [results.stats], saves=saves) if call.step_tensors and not call.groups else None


def for_dq(call: Call, tensors: BackwardTensors, split_fp16: bool = False) -> Launch | None:
    """The launch for dQ and δ, or None if it cannot run."""
    dense = call.k, call.v, tensors.d_out, tensors.saved_out, tensors.stats, tensors.d_q
    return _select(call, _backward_kind(call, "dq", split_fp16), dense, [tensors.deltas])


def for_dq_dbias(call: Call, tensors: BackwardTensors, bias: View, d_bias: View) -> Launch | None:
    """The launch for dQ, δ and the gradient of `bias`, or None if it cannot run. That must be the pair bias."""
    dense = call.k, call.v, tensors.d_out, tensors.saved_out, tensors.stats, tensors.d_q
    launch = _select(call, "dq_dbias", dense, [tensors.deltas, d_bias])
    if launch is None or launch.pair_bias is not bias or d_bias.shape != bias.distinct:
        return None
    return launch if launch.axes.shared == launch.axes.sizes[-1] else None


def for_dkdv(call: Call, tensors: BackwardTensors, split_fp16: bool = False) -> Launch | None:
    """The launch for dK and dV, or None if it cannot run."""
    dense = call.k, call.v, tensors.d_out, tensors.stats, tensors.deltas, tensors.d_k, tensors.d_v
    kind = _backward_kind(call, "dkdv", split_fp16)
    return None if call.groups and kind != "listed_dkdv" else _select(call, kind, dense, over_keys=False)


def _backward_kind(call: Call, gradient: str, split_fp16: bool) -> str:
    """The table's key for "dq" or "dkdv"."""
    if split_fp16:
        return f"split_fp16_{gradient}"
    if _has_boolean_mask(call):
        return f"listed_{gradient}"
    return f"{gradient}_with_pairs" if call.step_tensors else gradient


def is_ahead_of_cudnn(call: Call, trains: bool, orders: Sequence[int]) -> bool:
    """Whether the forward goes to a Gluon kernel that beats cuDNN's, and in training both backward kernels can run.

    Those need not pay: a causal step is ahead even at lengths that leave dQ to the portable kernel. The result's
    gradient is taken to be laid out like the result, and `orders` is as for `Call.new_gradients`.
    """
    results = call.new_results(saves=trains)
    launch = for_forward(call, results, saves=trains)
    if launch is None or not hopper_config.beats_cudnn(
        launch.kind, launch.config.dim, launch.config.causal, launch.work
    ):
        return False
    if not trains:
        return True
    tensors = call.new_gradients(*results, orders)
    return bool(for_dq(call, tensors) and for_dkdv(call, tensors))


def _select(
    call: Call,
    kind: str,
    dense: Sequence[View],
    others: Sequence[View] = (),
    over_keys: bool = True,
    saves: bool = False,
) -> Launch | None:
    """The launch of this kind of kernel, or None if it cannot take the call's steps, layouts or sizes.

    Like q and the pair bias, the `dense` views are read or written 16 bytes at a time. The `others` are not.
    """
    split_fp16, is_triangle, dim = kind.startswith("split_fp16"), kind.endswith("triangle"), call.q.shape[-1]
    if not call.plan.hopper or call.spec.sinks or (call.dtype == torch.float32) != split_fp16:
        return None
    if split_fp16 and (call.steps or call.components(split_fp16) != 2):
        return None
    listed = kind.startswith("listed")
    biases = [] if listed else call.step_tensors
    if not (listed or (_has_triangle_biases(call, is_triangle) if biases else _is_plain_or_causal(call, split_fp16))):
        return None
    pair_bias = next((view for view in biases if view.strides[-2]), None)
    key_bias = next((view for view in biases if not view.strides[-2]), None)
    copied = call.q, *dense, *call.random_numbers, *(view for view in biases if view is pair_bias or not is_triangle)
    causal = bool(call.steps) and call.static_step(0).has_upper
    entry = TABLE.get((kind, dim, causal or listed))
    if entry is None or dim != call.v.shape[-1] or not all(_has_aligned_rows(call, view) for view in copied):
        return None
    if entry.tiles.bias_major and (key_bias or Skipping(call).block_masked):  # they would skip no block of a mask
        return None
    if entry.tiles.bias_major and not is_triangle and (call.groups or call.spec.saves_copy):  # only SDPA's is tested
        return None
    sharing = [axis for axis, stride in enumerate(pair_bias.strides[:-2]) if not stride] if pair_bias else []
    inner = sharing if pair_bias and (over_keys or entry.tiles.bias_major) else call.groups
    axes = Axes(call.outer, (call.q, *call.aux, *dense, *others), inner)
    if len(axes.sizes) > 3 or axes.count * max(call.queries, call.keys) > _MOST_ROWS:
        return None
    if pair_bias and over_keys and axes.outer_strides(pair_bias)[-1]:
        return None
    if is_triangle and not all(axes.outer_strides(view)[-1] for view in (call.q, *dense)):  # one copy spans that axis
        return None
    group = axes.shared if call.groups and not over_keys else 1
    if group not in (1, axes.sizes[-1]):
        return None
    rows, loop_length = (call.queries, call.keys) if over_keys else (call.keys, call.queries)
    tiles = entry.with_dropout if call.spec.dropout else entry.tiles_for(rows)
    if tiles is None:
        return None
    ends_by_itself = is_triangle or (causal and over_keys) or kind == "split_fp16_dkdv"  # the rest adds nothing
    config = replace(
        tiles,
        dim=dim,
        mma_name="bfloat16" if call.dtype == torch.bfloat16 else "float16",
        causal=causal,
        windowed=listed and call.static_step(0).has_lower,
        listed=listed,
        grouped=group > 1,
        rounds=call.spec.rounds and not split_fp16,
        safe_softmax=call.spec.safe_softmax,
        ragged=loop_length % tiles.block != 0 and not ends_by_itself,
        split_fp16=split_fp16,
        pair_bias=pair_bias is not None,
        key_bias=key_bias is not None,
        dropout=call.spec.dropout,
        saves=saves,
        saves_copy=saves and call.spec.saves_copy,
        unshifted=kind == "unshifted",
    )
    shared = axes.sizes[-1] if over_keys else math.prod(call.outer[axis] for axis in sharing)
    band = call.steps[0].band.upper - call.steps[0].band.lower + 1 if config.windowed else math.inf
    work = Work(axes.count, rows, loop_length, call.plan.processors, shared, group, band)
    return Launch(call, kind, config, axes, work, pair_bias, key_bias)


def _is_plain_or_causal(call: Call, split_fp16: bool) -> bool:
    """Whether there is no step, or only a causal mask that acts as −inf and leaves every row a key."""
    if len(call.steps) > 1 or not call.may_scale_late(split_fp16):
        return False
    if not call.steps:
        return True
    step, static = call.steps[0], call.static_step(0)
    low = acts_as_minus_infinity(step.kind, step.number, call.dtype if call.spec.rounds else torch.float32)
    return low and static.has_upper and not static.has_lower and step.band.upper >= 0


def _has_boolean_mask(call: Call) -> bool:
    """Whether the only step is a boolean mask as SDPA's kernels take it, which the heads of a group share.

    No row then needs a removed block, and no copy of the result needs shared memory.
    """
    if len(call.steps) != 1 or call.spec.saves_copy or not (call.spec.safe_softmax and call.may_scale_late(False)):
        return False
    (step,) = call.steps
    if step.kind != "fill" or step.number != -math.inf or not (step.tensor and step.tensor.strides[-1]):
        return False
    return not any(step.tensor.strides[axis] for axis in call.groups)


def _has_triangle_biases(call: Call, is_forward: bool) -> bool:
    """Whether the steps only add a pair bias in bfloat16, and perhaps a key bias, as the kernel would round them.

    Two biases are added to each other in half precision, as in `launch.paired`. Where that would not, the forward can
    also add a key bias to the scores first.
    """
    plain = all(step.kind in ("add", "hold") and step.tensor and step.number == 1 for step in call.steps)
    pairs, keys = ([view for view in call.aux if bool(view.strides[-2]) == wanted] for wanted in (True, False))
    if not plain or len(pairs) != 1 or len(keys) > 1 or not call.dtype == pairs[0].dtype == torch.bfloat16:
        return False
    if not keys or (keys[0].dtype == torch.bfloat16 and call.spec.rounds):
        return True
    first = call.steps[0]
    return is_forward and first.kind == "add" and first.tensor is keys[0] and keys[0].dtype in _KEY_BIAS_TYPES


def _has_aligned_rows(call: Call, view: View) -> bool:
    """Whether each row is dense and starts at a multiple of 8 elements, and only a bias's rows repeat."""
    aligned = all(stride % 8 == 0 and stride < _LONGEST_STRIDE for stride in view.strides[:-1])
    distinct = view.strides[-2] or view.shape[-2] == 1 or view in call.aux
    return bool(aligned and distinct and view.strides[-1] == 1 and call.plan.is_aligned(view.buffer))
