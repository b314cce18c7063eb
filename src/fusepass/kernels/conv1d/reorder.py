"""The change of memory order as a pass of its own, for the calls that `config.needs_reorder_pass` names."""

import triton
import triton.language as tl

from fusepass._torch.strides import dense_strides
from fusepass.kernels.conv1d.config import needs_reorder_pass, runs_along_time, strided
from fusepass.kernels.conv1d.spec import Spec
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan

_TILE = tl.constexpr(64)  # channels, and steps


@triton.jit
def _pointers(tensor, batch, channel, time):
    return tensor.pointer + batch * tensor.batch_stride + channel * tensor.channel_stride + time * tensor.time_stride


@triton.jit
def fusepass_conv1d_reorder(source, target, channels, length):
    """Copies one square tile of [B, C, L]."""
    program, blocks, stretches = tl.program_id(0), tl.cdiv(channels, _TILE), tl.cdiv(length, _TILE)
    batch = (program // blocks // stretches).to(tl.int64)
    channel = (program % blocks).to(tl.int64) * _TILE + tl.arange(0, _TILE)[:, None]
    time = (program // blocks % stretches).to(tl.int64) * _TILE + tl.arange(0, _TILE)[None, :]
    inside = (channel < channels) & (time < length)
    tl.store(_pointers(target, batch, channel, time), tl.load(_pointers(source, batch, channel, time), inside), inside)


def staging_buffer(plan: LaunchPlan, y: Buffer, x: Buffer, weight: Buffer, spec: Spec) -> Buffer:
    """The buffer that a kernel takes for y or its gradient: a new one in x's order if the pass is needed, or else y."""
    if not (y.meta.numel() and needs_reorder_pass(x, y, weight, spec)):
        return y
    return plan.empty(y.shape, y.meta.dtype, dense_strides(y.shape, (0, 1, 2) if runs_along_time(x) else (0, 2, 1)))


def launch_reorder(plan: LaunchPlan, source: Buffer, target: Buffer) -> None:
    """Copies between a buffer and its `staging_buffer`, unless they are the same."""
    if source is not target:
        batch, channels, length = source.shape
        grid = [batch * triton.cdiv(channels, _TILE.value) * triton.cdiv(length, _TILE.value)]
        plan.launch(fusepass_conv1d_reorder, grid, strided(source), strided(target), channels, length, num_warps=4)
