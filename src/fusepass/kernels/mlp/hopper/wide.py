"""A wide MLP's hidden tensor on Hopper: a matrix product with the activation as its epilogue.

A tile is 128 tokens by two halves of 128 channels: the same ones of u and of v, or without a value layer 256 of u.
Two consumers have 64 tokens each. They round a tile's sums, as eager does, and hold them while the next tile's first
products run. So the tensor cores never wait for the activation or the stores.
"""

from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import columns_layout, new_tiles, sums_layout, zeros
from fusepass.kernels.mlp.activation import activated
from fusepass.kernels.mlp.wide import Config, Linear
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.runtime.launcher import Descriptor, unspecialized
from fusepass.kernels.runtime.triton_compat import barrier, reinterpret, tma_load, tma_store

_TOKENS, _HALF, _DEPTH, _STAGES = map(gl.constexpr, (128, 128, 64, 4))
_PIECES = gl.constexpr(4)  # in which a tile is finished, each beside one step of the next
_PIECE = gl.constexpr(_HALF.value // _PIECES.value)
_BAND = gl.constexpr(16)  # tiles of tokens that go through the channels together, so that both operands stay in L2


class Sizes(NamedTuple):
    """The number of tokens, of hidden channels, and of x's channels."""

    tokens: Any
    hidden: Any
    dim: Any


class Shared(NamedTuple):
    """What is in shared memory."""

    x: Any
    weights: Any
    staged: Any  # the result's pieces on their way out, four for each consumer
    pipe: pipeline.Pipeline


def launch(plan: LaunchPlan, x: Buffer, layers: list[Linear], h: Buffer, config: Config) -> None:
    """Adds the kernel to the plan. One program stays on each multiprocessor."""

    def descriptor(matrix: Buffer, *block: int, order: int = 1) -> Descriptor:
        return Descriptor(matrix, matrix.shape[::order], matrix.strides[::order], block[::order])

    halves, order = (layers[0], layers[-1]), -1 if config.transposed else 1
    weights = (descriptor(half.weight, _HALF.value, _DEPTH.value, order=order) for half in halves)
    sizes = Sizes(*unspecialized((*h.shape, x.shape[1])))
    tiles = triton.cdiv(sizes.tokens, _TOKENS.value) * triton.cdiv(sizes.hidden * len(layers), 2 * _HALF.value)
    matrices = descriptor(x, _TOKENS.value, _DEPTH.value), *weights, descriptor(h, 64, _PIECE.value)
    args = *matrices, *(half.bias for half in halves), sizes, config
    plan.launch(fusepass_mlp_hidden_sm90, (min(plan.processors, tiles),), *args, num_warps=4, maxnreg=168)


@gluon.jit
def _grid(sizes, C: gl.constexpr):
    """The number of tiles along the tokens, and along the channels."""
    return gl.cdiv(sizes.tokens, _TOKENS), gl.cdiv(sizes.hidden, _HALF if C.gated else 2 * _HALF)


@gluon.jit
def _place(tile, sizes, C: gl.constexpr):
    """A tile's first token, and the first channel of each half."""
    down, across = _grid(sizes, C)
    top, inside = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    height = gl.minimum(down - top, _BAND)
    channel = inside // height * (_HALF if C.gated else 2 * _HALF)
    return (top + inside % height) * _TOKENS, (channel, channel if C.gated else channel + _HALF)


@gluon.jit
def _steps(sizes):
    """Along x's channels. ptxas serialises the products unless it sees that their loop runs at least once."""
    return gl.maximum(gl.cdiv(sizes.dim, _DEPTH), _PIECES + 1)


@gluon.jit
def _produce(x, weights, shared, sizes, C: gl.constexpr):
    state = pipeline.start()
    down, across = _grid(sizes, C)
    xs = reinterpret(shared.x, x.dtype, [_STAGES, _TOKENS, _DEPTH], shared.x.layout)
    SHAPE: gl.constexpr = [2 * _STAGES, _DEPTH, _HALF] if C.transposed else [2 * _STAGES, _HALF, _DEPTH]
    halves = reinterpret(shared.weights, x.dtype, SHAPE, shared.weights.layout)
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        token, channels = _place(tile, sizes, C)
        for first in range(0, _steps(sizes) * _DEPTH, _DEPTH):
            filled = pipeline.acquire(shared.pipe, state, x.block_type.nbytes + 2 * weights[0].block_type.nbytes)
            tma_load(x, [token, first], filled, xs.index(state.stage))
            for n in gl.static_range(2):
                at = [first, channels[n]] if C.transposed else [channels[n], first]
                tma_load(weights[n], at, filled, halves.index(2 * state.stage + n))
            state = pipeline.advance(state, _STAGES)


@gluon.jit
def _step(total, shared, state, before, IS_FIRST: gl.constexpr, G: gl.constexpr, C: gl.constexpr):
    """Starts one stage's product, and frees the stage `before` it. Gives the sums, the next state and this stage."""
    pipeline.wait(shared.pipe, state)
    left, right = shared.x.index(2 * state.stage + G), shared.weights.index(state.stage)
    right = right if C.transposed else right.permute((1, 0))
    total = warpgroup_mma(left, right, total, use_acc=not IS_FIRST, is_async=True)
    if not IS_FIRST:
        warpgroup_mma_wait(1, deps=[zeros(8)])  # it wants a tensor, and the sums are not ready
        pipeline.release(shared.pipe, before)
    return total, pipeline.advance(state, _STAGES), state.stage


@gluon.jit
def _halves(tile):
    WIDTH: gl.constexpr = tile.shape[1] // 2
    left, right = gl.split(gl.permute(gl.reshape(tile, (64, 2, WIDTH)), (0, 2, 1)))
    return gl.convert_layout(left, sums_layout(WIDTH), True), gl.convert_layout(right, sums_layout(WIDTH), True)


@gluon.jit
def _load_bias(bias, channel, sizes):
    channels = channel + gl.arange(0, _HALF, columns_layout(_HALF))
    return -0.0 if bias is None else gl.load(bias + channels, channels < sizes.hidden, 0.0)[None, :]


@gluon.constexpr_function
def _packing(dtype):
    return f"cvt.rn.{'bf16' if dtype.is_bf16() else 'f16'}x2.f32 $0, $2, $1;"


@gluon.constexpr_function
def _unpacking(dtype):
    if dtype.is_bf16():
        return "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"


@gluon.jit
def _finish(held, N: gl.constexpr, h, shared, token, channels, G: gl.constexpr, C: gl.constexpr):
    """Activates and stores piece `N` of the `held` sums, of which each word has one from each half."""
    words = _halves(_halves(held)[N // 2])[N % 2]
    u, v = gl.inline_asm_elementwise(_unpacking(h.dtype), "=&r,=r,r", [words], (gl.float32, gl.float32), True, 1)
    pieces = (activated(u, C)[0] * v,) if C.gated else (activated(u, C)[0], activated(v, C)[0])
    SLOT: gl.constexpr = 4 * G + N % 2 * 2
    tma.store_wait(len(pieces))
    barrier()  # one thread issues the stores, and so only it has waited
    for n in gl.static_range(len(pieces)):
        shared.staged.index(SLOT + n).store(pieces[n].to(h.dtype))
    fence_async_shared()
    barrier()
    for n in gl.static_range(len(pieces)):
        tma_store(h, [token + 64 * G, channels[n] + N * _PIECE], shared.staged.index(SLOT + n))


@gluon.jit
def _consume(h, first_bias, second_bias, shared, sizes, G: gl.constexpr, C: gl.constexpr):
    """Computes 64 tokens of this program's tiles. What it holds at first lies past the end, where TMA drops it."""
    state = pipeline.start()
    down, across = _grid(sizes, C)
    held, token, channels = zeros(_HALF).to(gl.int32), sizes.tokens, (gl.to_tensor(0), gl.to_tensor(0))
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        total, before = zeros(2 * _HALF), state.stage
        for n in gl.static_range(_PIECES):
            total, state, before = _step(total, shared, state, before, n == 0, G, C)
            _finish(held, n, h, shared, token, channels, G, C)
        for _ in range(_PIECES, _steps(sizes)):
            total, state, before = _step(total, shared, state, before, False, G, C)
        token, channels = _place(tile, sizes, C)
        biases = _load_bias(first_bias, channels[0], sizes), _load_bias(second_bias, channels[1], sizes)
        u, v = _halves(warpgroup_mma_wait(0, deps=[total]))
        pipeline.release(shared.pipe, before)
        held = gl.inline_asm_elementwise(
            _packing(h.dtype), "=r,f,f", [u + biases[0], v + biases[1]], gl.int32, False, 1
        )
    for n in gl.static_range(_PIECES):
        _finish(held, n, h, shared, token, channels, G, C)
    tma.store_wait(0)


@gluon.jit
def fusepass_mlp_hidden_sm90(x, first, second, h, first_bias, second_bias, sizes, C: gl.constexpr):
    """The first four arguments are descriptors. `first` and `second` are the weights of a tile's halves."""
    shared = Shared(
        x=new_tiles(x.dtype, 2 * _STAGES, 64, _DEPTH),
        weights=new_tiles(
            x.dtype, _STAGES, _DEPTH if C.transposed else 2 * _HALF, 2 * _HALF if C.transposed else _DEPTH
        ),
        staged=new_tiles(x.dtype, 8, 64, _PIECE),
        pipe=pipeline.new_pipeline(_STAGES, C),
    )
    fence_async_shared()
    gl.warp_specialize([
        (_consume, (h, first_bias, second_bias, shared, sizes, 0, C)),
        (_consume, (h, first_bias, second_bias, shared, sizes, 1, C)),
        (_produce, (x, (first, second), shared, sizes, C)),
    ], [4, 1], [240, 24])  # fmt: skip
