"""Which calls the Gluon kernels take, and how. The numbers were measured on an H200, with C = 128."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusepass.kernels.constants import Constant
from fusepass.kernels.mlp.config import STEP, Config
from fusepass.kernels.mlp.tokens import Tokens
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.runtime.launcher import Descriptor

TOKENS = 64  # in a consumer's tile
CHUNK = STEP  # rows of the weights in a stage


@dataclass(eq=False, repr=False)
class Roles(Constant):
    """The stages of the pipelines that feed the consumers. It is launched like a portable kernel's `Tile`."""

    up_stages: int
    down_stages: int  # 0 for projections
    consumers: int = 2
    tokens = TOKENS

    def descriptor(self, weights: Buffer, config: Config) -> Descriptor:
        """All the packed weights, as rows of C."""
        return Descriptor(weights, [config.part_size // config.dim, config.dim], [config.dim, 1], [CHUNK, config.dim])

    def matrices(self, *workspace: Buffer | None) -> list[Descriptor | None]:
        """The backward's workspace. z and d_update are stored by whole tiles, and the other two by chunks."""
        widths = (None, CHUNK, CHUNK, None)
        return [
            matrix and Descriptor(matrix, matrix.shape, matrix.strides, [TOKENS, width or matrix.shape[1]])
            for matrix, width in zip(workspace, widths, strict=True)
        ]

    def launch(self, plan: LaunchPlan, kernel: Any, tokens: int, *args: Any) -> None:
        """The kernel starts while the launch before it ends, with all the registers that three warpgroups can have."""
        programs = min(plan.processors, -(-tokens // (self.consumers * TOKENS)))
        plan.launch(kernel, (programs,), *args, self, num_warps=4, maxnreg=168, launch_pdl=True)


def _takes(plan: LaunchPlan, config: Config) -> bool:
    return plan.hopper and config.parts == 1 and config.dim in (64, 128) and config.out in (0, config.dim)


def _is_in_vectors(plan: LaunchPlan, tensor: Tokens) -> bool:
    """Whether its rows can be copied 16 bytes at a time. Triton knows that only of strides that are multiples of 16."""
    return plan.is_aligned(tensor.data) and tensor.channel_stride == 1 and not any(s % 16 for s in tensor.strides)


def forward_roles(plan: LaunchPlan, config: Config, x: Tokens, value: Tokens | None) -> Roles | None:
    """The settings for `fusepass_mlp_fwd_sm90`, or None where it does not apply."""
    if not (_takes(plan, config) and _is_in_vectors(plan, x)):
        return None
    if value:  # a whole tile of it waits in shared memory
        return Roles(2, 2) if config.hidden in (64, 128) and _is_in_vectors(plan, value) else None
    return Roles(3, 2)


def backward_roles(plan: LaunchPlan, config: Config) -> Roles | None:
    """The same for `fusepass_mlp_bwd_sm90`. With 64 channels and one layer up, ptxas may serialise its products."""
    suits = config.v_from == "layer" or (config.v_from == "none" and config.dim == 128)
    return Roles(2, 2) if _takes(plan, config) and suits else None


def projections_backward_roles(plan: LaunchPlan, config: Config, gradients: Sequence[Buffer]) -> Roles | None:
    """The same for `fusepass_projections_bwd_sm90`."""
    return Roles(4, 0) if _takes(plan, config) and all(map(plan.is_aligned, gradients)) else None
