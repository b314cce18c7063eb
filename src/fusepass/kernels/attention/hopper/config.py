"""Which calls the Gluon kernels take, with what tiles, and from what size. The numbers were measured on an H100."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusepass.kernels.attention.block_mask import Skipping
from fusepass.kernels.attention.call import Axes, BackwardTensors, Call, Results, View
from fusepass.kernels.attention.spec import acts_as_minus_infinity
from fusepass.kernels.runtime.launcher import Descriptor, unspecialized

_LONGEST_STRIDE = 1 << 38  # a descriptor has 40 bits for one, in bytes
_MOST_ROWS = 1 << 30  # in all matrices together, so that tiles can be counted in 32 bits
_NARROWEST_BAND = 512  # the portable kernels' smaller tiles reach less far beyond a narrower one
_KEY_BIAS_TYPES = torch.bfloat16, torch.float32
_SHORTEST = 128  # rows of a short call: see `_Entry.short_up_to`
_SHORT_FROM_ELEMENTS = 1 << 24  # of its q and of its k
_REGISTERS = {2: 168, 3: 128, 4: 96}  # for each thread at the start, by the number of consumers


@dataclass(frozen=True)
class Config:
    """A Gluon kernel's compile-time constants, which it calls `C`. No length is among them."""

    block: int  # keys in one iteration of the loop, or queries for dK and dV
    stacked: int  # consumers that share a matrix
    matrices: int  # in one tile
    stages: int
    own_stages: int = 1  # for the rows that the consumers own
    in_registers: bool = True  # they keep those rows there
    pingpong: bool = True  # they alternate at the tensor cores
    order: str = "together"  # of an iteration's two products: see `softmax.key_loop` and `dkdv._query_loop`
    each: int = 1  # matrices for each consumer
    bias_major: bool = False  # the matrices that share a pair bias run together, since it is too large for L2
    # The table leaves the rest to the call.
    dim: int = 0
    mma_name: str = ""
    causal: bool = False  # a band cuts off the later keys
    windowed: bool = False  # and the earlier ones, which needs a list
    listed: bool = False  # there is a boolean mask: see `masks`
    grouped: bool = False  # dK and dV add up the heads of the last outer axis
    rounds: bool = False  # the model holds its scores in half precision
    safe_softmax: bool = False
    ragged: bool = False  # the blocks do not divide the loop's length
    split_fp16: bool = False
    pair_bias: bool = False
    key_bias: bool = False
    dropout: bool = False
    saves: bool = False  # the statistics
    saves_copy: bool = False  # and the result in fp32
    unshifted: bool = False

    @property
    def consumers(self) -> int:
        return self.stacked * self.matrices // self.each

    @property
    def rows(self) -> int:
        return 64 * self.stacked

    @property
    def mma_type(self) -> Any:
        return getattr(tl, self.mma_name)


class Work(NamedTuple):
    """The sizes on which it depends whether a launch pays. See `Shape`."""

    matrices: int
    rows: int
    loop_length: int
    processors: int
    sharing: int = 1  # matrices with the same pair bias
    group: int = 1  # matrices that one tile of dK and dV adds up
    band: float = math.inf  # keys that a query may read


class _Entry(NamedTuple):
    tiles: Config
    pays_from: float  # the shorter length, from which it is ahead of the portable kernel
    beats_cudnn_from: float = math.inf
    least_scores: int = 1 << 26  # below which encoding the descriptors costs more than it gains
    least_fill: float = 0.8  # the portable kernels have smaller tiles, and lose less to ragged ones
    least_sharing: int = 1
    longest: float = math.inf  # of the loops that pay
    taller: Config | None = None  # tiles that are faster, unless they add more rows past the end
    with_dropout: Config | None = None  # its tiles for that, if it then pays
    short_up_to: int = 0  # the length up to which training waits for memory, and is ahead of cuDNN at any fill

    def tiles_for(self, rows: int) -> Config:
        return self.taller if self.taller and -rows % self.taller.rows <= -rows % self.tiles.rows else self.tiles

    def takes_as_short(self, dim: int, work: Work) -> bool:
        shorter, longer = sorted((work.rows, work.loop_length))
        is_large = work.matrices * shorter * dim >= _SHORT_FROM_ELEMENTS
        return is_large and shorter >= _SHORTEST and longer <= self.short_up_to


_NARROW, _WIDE, _FOR_KEYS = Config(128, 2, 1, stages=4), Config(128, 2, 1, stages=3), Config(64, 2, 1, stages=6)
_FOR_WIDE_KEYS = Config(64, 2, 1, stages=3, own_stages=2, in_registers=False, order="apart")
_OF_THREE = Config(128, 3, 1, stages=4, own_stages=2, in_registers=False)
_OF_FOUR = Config(64, 4, 1, stages=8, own_stages=2, in_registers=False, pingpong=False)
_OF_FOUR_MATRICES = Config(64, 2, 4, stages=3, own_stages=2, each=4)
_OF_TWO_MATRICES = Config(64, 2, 2, stages=4, own_stages=2, each=2)  # which leaves room to stage the fp32 result
_SPLIT_BACKWARD = Config(64, 2, 1, stages=10)
_WITH_PAIRS = _Entry(replace(_FOR_KEYS, pingpong=False), 256, least_fill=0.9, least_sharing=64)
_WITH_A_BIAS = _Entry(Config(64, 2, 1, stages=4, bias_major=True), 1024, least_sharing=2)
_SAVING_WIDE = _Entry(Config(64, 2, 1, stages=3), 1024, with_dropout=Config(64, 2, 1, stages=3))
_DQ_WIDE = _Entry(Config(64, 2, 1, stages=2), math.inf)  # it pays only in short steps
_DKDV = _Entry(_FOR_KEYS, 1024, with_dropout=_FOR_KEYS, short_up_to=768)
_DKDV_WIDE = _Entry(_FOR_WIDE_KEYS, 1024, with_dropout=replace(_FOR_WIDE_KEYS, stages=2))
_LISTED = _Entry(_FOR_KEYS, 1024, least_scores=1 << 27)
# By kind, head size and whether there is a causal mask. A boolean mask makes a kind "listed", and counts as causal.
# With heads of 64 only its dK and dV are ahead of the portable kernels.
_TABLE = {
    ("triangle", 32, False): _Entry(_OF_FOUR_MATRICES, 256, least_scores=1 << 27, least_fill=0.5, least_sharing=16),
    ("saving_triangle", 32, False): _WITH_PAIRS._replace(
        tiles=_OF_TWO_MATRICES, taller=replace(_OF_TWO_MATRICES, stacked=3, stages=3), least_fill=0.8
    ),
    ("dq_dbias", 32, False): _WITH_PAIRS._replace(tiles=Config(64, 2, 1, stages=2), least_fill=0.8, longest=512),
    ("dkdv_with_pairs", 32, False): _WITH_PAIRS._replace(taller=Config(64, 3, 1, 4, pingpong=False, order="apart")),
    ("split_fp16", 64, False): _Entry(Config(128, 2, 1, stages=6), 512, least_scores=1 << 24),
    ("split_fp16_dq", 64, False): _Entry(_SPLIT_BACKWARD, 512),
    ("split_fp16_dkdv", 64, False): _Entry(_SPLIT_BACKWARD, 512),
    ("triangle", 64, False): _Entry(replace(_OF_TWO_MATRICES, stages=3, bias_major=True), 1024, least_sharing=4),
    ("dq_with_pairs", 64, False): _WITH_A_BIAS,
    ("dkdv_with_pairs", 64, False): _WITH_A_BIAS,
    ("listed", 128, True): _LISTED._replace(tiles=_WIDE, pays_from=1536),
    ("listed_dq", 128, True): _LISTED._replace(tiles=Config(64, 2, 1, stages=3)),
    ("listed_dkdv", 64, True): _LISTED,
    ("listed_dkdv", 128, True): _LISTED._replace(tiles=_FOR_WIDE_KEYS),
    ("unshifted", 64, False): _Entry(_OF_FOUR, 1024, 1024, 1 << 27, least_fill=0.9),
    ("unshifted", 64, True): _Entry(replace(_NARROW, order="overlapped"), 1024, 1536),
    ("unshifted", 128, False): _Entry(_WIDE, 1024, 4096),
    ("unshifted", 128, True): _Entry(_WIDE, 1024, 2048),
    ("shifted", 64, False): _Entry(_OF_THREE, 2048, least_fill=0.9),
    ("shifted", 64, True): _Entry(_NARROW, 2048, 4096),
    ("shifted", 128, False): _Entry(_WIDE, 1024),
    ("shifted", 128, True): _Entry(_WIDE, 1024),
    ("saving", 64, False): _Entry(replace(_OF_THREE, stages=3), 1024, least_fill=0.9, short_up_to=768),
    ("saving", 64, True): _Entry(_NARROW, 1024, 1024, short_up_to=768),
    ("dq", 64, False): _Entry(_NARROW, 1024, least_fill=0.9, short_up_to=768),
    ("dq", 64, True): _Entry(_NARROW, 2048, short_up_to=768),
    ("dkdv", 64, False): _DKDV._replace(least_fill=0.9),
    ("dkdv", 64, True): _DKDV,
    ("saving", 128, False): _SAVING_WIDE._replace(short_up_to=512),
    ("saving", 128, True): _SAVING_WIDE._replace(short_up_to=768),
    ("dq", 128, False): _DQ_WIDE._replace(short_up_to=512),
    ("dq", 128, True): _DQ_WIDE._replace(short_up_to=768),
    ("dkdv", 128, False): _DKDV_WIDE._replace(short_up_to=512),
    ("dkdv", 128, True): _DKDV_WIDE._replace(short_up_to=768),
}


def kind_of(dtype: torch.dtype, saves: bool) -> str:
    """The table's key for a forward in half precision without a pair bias."""
    return "saving" if saves else "unshifted" if dtype == torch.bfloat16 else "shifted"


def pays(kind: str, dim: int, causal: bool, work: Work) -> bool:
    """Whether this entry of the table is ahead of the portable kernel."""
    entry, scores = _TABLE[kind, dim, causal], work.matrices * work.rows * work.loop_length
    if entry.takes_as_short(dim, work):
        return True
    large = min(work.rows, work.loop_length) >= entry.pays_from and scores >= entry.least_scores
    suits = work.sharing >= entry.least_sharing and work.loop_length <= entry.longest and work.band >= _NARROWEST_BAND
    return large and suits and _fill(entry.tiles_for(work.rows), causal, work) >= entry.least_fill


def beats_cudnn(kind: str, dim: int, causal: bool, work: Work) -> bool:
    """Whether this entry of the table, if there is one, is ahead of cuDNN's kernel too."""
    entry = _TABLE.get((kind, dim, causal))
    if entry is None or not pays(kind, dim, causal, work):
        return False
    return min(work.rows, work.loop_length) >= entry.beats_cudnn_from or entry.takes_as_short(dim, work)


def _fill(tiles: Config, causal: bool, work: Work) -> float:
    """The share of the processors' time that goes into scores that exist. Causal tiles even out only in pairs."""

    def share(size: int, unit: int) -> float:
        return size / (math.ceil(size / unit) * unit)

    count = math.ceil(work.matrices / work.group / tiles.matrices) * math.ceil(work.rows / tiles.rows)
    busy = min(1.0, count / (2 * work.processors)) if causal else share(count, work.processors)
    return share(work.rows, tiles.rows) * share(work.loop_length, tiles.block) * busy


class Outer(NamedTuple):
    """The sizes of the three outer axes, or a matrix's coordinates on them."""

    slow: Any
    middle: Any
    fast: Any


class Shape(NamedTuple):
    """A launch's sizes. A program owns `rows` and loops over the other length: queries and keys, but for dK and dV."""

    outer: Outer
    rows: Any
    loop_length: Any
    diagonal: Any  # the highest key − query that a causal mask keeps


class Strided(NamedTuple):
    """A tensor with dense rows that a kernel writes without TMA."""

    base: Any
    outer_strides: Outer
    row_stride: Any


@dataclass(frozen=True)
class Launch:
    """A Gluon kernel's launch that can run. It is to be made only if it `pays`."""

    call: Call
    kind: str
    config: Config
    axes: Axes
    work: Work
    pair_bias: View | None
    key_bias: View | None

    @property
    def pays(self) -> bool:
        return pays(self.kind, self.config.dim, self.config.causal or self.config.listed, self.work)

    @property
    def shape(self) -> Shape:
        diagonal = self.call.steps[0].band.upper if self.config.causal else 0
        outer = Outer(*unspecialized((1, 1, *self.axes.sizes)[-3:]))
        return Shape(outer, *unspecialized((self.work.rows, self.work.loop_length, diagonal)))

    def descriptor(self, view: View | None, rows: int, columns: int = 0, matrices: int = 1) -> Descriptor | None:
        """A view, if there is one, for TMA copies of so many rows and columns: by default a head's channels."""
        if view is None:
            return None
        strides, sizes = (*self.outer_strides(view), *view.strides[-2:]), (*self.shape.outer, *view.shape[-2:])
        shape = [int(size) if stride else 1 for size, stride in zip(sizes, strides, strict=True)]
        block = [1, 1, matrices, rows, columns or self.config.dim]
        return Descriptor(view.buffer, shape, [stride or 8 for stride in strides], block)

    def strided(self, view: View, unit: int = 1) -> Strided:
        *outer, row = unspecialized([stride // unit for stride in (*self.outer_strides(view), view.strides[-2])])
        return Strided(view.buffer, Outer(*outer), row)

    def outer_strides(self, view: View) -> tuple[int, ...]:
        return (0, 0, *self.axes.outer_strides(view))[-3:]

    def add(self, kernel: Any, *args: Any, programs: int = 0, registers: int = 0) -> None:
        """Adds the launch to the call's plan, by default with the tile scheduler's grid."""
        config, shape = self.config, self.shape
        blocks = triton.cdiv(shape.rows, config.rows)
        tiles = shape.outer.slow * shape.outer.middle * triton.cdiv(shape.outer.fast, config.matrices) * blocks
        grid = (programs or min(self.work.processors, tiles),)
        scales = self.call.scales(late=not config.pair_bias, split_fp16=config.split_fp16)
        options = {"num_warps": 4, "maxnreg": registers or _REGISTERS[config.consumers], "enable_fp_fusion": False}
        self.call.plan.launch(kernel, grid, *args, shape, scales, config, **options)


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
    if launch is None or not beats_cudnn(launch.kind, launch.config.dim, launch.config.causal, launch.work):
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
    entry = _TABLE.get((kind, dim, causal or listed))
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
