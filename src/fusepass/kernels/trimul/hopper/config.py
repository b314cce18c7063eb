"""Which calls the Gluon kernels take, and how. The numbers were measured on an H100."""

from dataclasses import dataclass

from fusepass.kernels.constants import Constant
from fusepass.kernels.trimul.call import Call
from fusepass.kernels.trimul.tiles import Pairs

IN_TOKENS = 128  # in a tile of `fusepass_trimul_in_fwd_sm90`
WARPGROUP_TOKENS = 64  # in a tile of the kernels whose weights are `resident`
FEWEST_PAIRS = 256 * 256  # at a quarter of this, the portable kernels are as fast


@dataclass(eq=False, repr=False)
class Roles(Constant):
    """The settings of the producer and the consumers in `fusepass_trimul_in_fwd_sm90`."""

    group: int  # tokens that are normalised at once
    ahead: int  # groups that wait in shared memory. With none they wait in L2, which leaves more of L1 to the weights
    registers: int  # of a consumer. The producer gets the rest


# By C and the operands' parts. The pipeline has room for 384 half-precision channels.
_ROLES = {
    (128, 1): Roles(64, 2, 184),
    (128, 2): Roles(32, 2, 208),
    (256, 1): Roles(32, 2, 200),
    (384, 1): Roles(16, 0, 208),
}


@dataclass(eq=False, repr=False)
class Product(Constant):
    """The settings of `fusepass_trimul_bmm_fwd_sm90`."""

    incoming: bool
    parts: int
    edge: int = 128  # of a tile of t
    depth: int = 64
    stages: int = 3  # two programs of one part fit a multiprocessor, or one of two
    piece: int = 64  # columns of t that pass through shared memory at once


def is_large(call: Call) -> bool:
    """Whether Gluon kernels run here, and the call has enough pairs for them."""
    return call.plan.hopper and call.batch * call.area >= FEWEST_PAIRS


def _takes(call: Call, x: Pairs) -> bool:
    """Whether the Gluon kernels take this x, which they read 16 bytes at a time.

    Triton knows a stride to be even only if it is a multiple of 16.
    """
    even = not any(stride % 16 for stride in (x.batch_stride, x.row_stride, x.column_stride))
    aligned = call.plan.is_aligned(x.data) and x.channel_stride == 1 and even
    return aligned and is_large(call)


def roles(call: Call, x: Pairs | None) -> Roles | None:
    """The settings for `fusepass_trimul_in_fwd_sm90`, or None where it does not apply."""
    fits = x and call.hidden in (128, 256) and _takes(call, x)
    return _ROLES.get((call.dim, call.config.parts)) if fits else None


def groups(call: Call, x: Pairs | None) -> int:
    """The warpgroups in a program of `fusepass_trimul_out_fwd_sm90`, or 0. Two programs of one are faster."""
    config, widths = call.config, (call.dim, call.hidden)
    fits = widths in ((128, 128), (256, 128), (384, 128)) or (widths == (256, 256) and config.gate != "first")
    if not (x and fits and config.parts == 1 and _takes(call, x)):
        return 0
    two_fit = call.dim == 128 and (config.gate_from != "recomputed" or x.data.meta.element_size() == 2)
    return 1 if two_fit else 2


def takes_backward(call: Call, *copied: str) -> bool:
    """Whether a Gluon kernel takes this half of the backward, with its `copied` tensors. Its weights must fit an SM."""
    config = call.config
    fits = (call.dim, call.hidden) == (128, 128) and config.gate_from == "recomputed" and not config.scaled
    return fits and all((pairs := call.pairs(name, call.dim)) and _takes(call, pairs) for name in copied)
