"""Which calls the Gluon kernels take, and how. The numbers were measured on an H100, with C = 128."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusepass.kernels.constants import Constant
from fusepass.kernels.mlp.call import BackwardCall
from fusepass.kernels.mlp.config import STEP, Config
from fusepass.kernels.mlp.tokens import Tokens, as_tokens
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.runtime.launcher import Descriptor

TOKENS = 64  # in a consumer's tile
CHUNK = STEP  # rows of the weights in a stage
SPECIALIZED = {"num_warps": 4, "maxnreg": 168, "launch_pdl": True}  # all the registers that three warpgroups can have


@dataclass(eq=False, repr=False)
class Roles(Constant):
    """The stages of a producer's pipelines, and whether its consumers take turns. It is launched like a `Tile`."""

    up_stages: int
    down_stages: int  # 0 for projections
    pingpong: bool = False
    consumers: int = 2

    def descriptor(self, weights: Buffer, config: Config) -> Descriptor:
        """All the packed weights, as rows of C."""
        return Descriptor(weights, [config.part_size // config.dim, config.dim], [config.dim, 1], [CHUNK, config.dim])

    def programs(self, plan: LaunchPlan, tokens: int) -> int:
        return min(plan.processors, -(-tokens // (self.consumers * TOKENS)))

    def norm_sums(self, plan: LaunchPlan, tokens: int) -> int:
        """How many partial sums a backward gives for the norm's parameters."""
        return self.programs(plan, tokens) * self.consumers

    def launch(self, plan: LaunchPlan, kernel: Any, tokens: int, *args: Any) -> None:
        plan.launch(kernel, (self.programs(plan, tokens),), *args, self, **SPECIALIZED)


@dataclass(eq=False, repr=False)
class WgradRoles(Constant):
    """The stages of `fusepass_mlp_wgrad_sm90`, which fill the shared memory."""

    tile_stages: int = 4
    factor_stages: int = 2
    consumers: int = 2


def _takes(plan: LaunchPlan, config: Config) -> bool:
    return plan.hopper and config.parts == 1 and config.dim in (64, 128) and config.out in (0, config.dim)


def _is_in_vectors(plan: LaunchPlan, tensor: Tokens) -> bool:
    """Whether its rows can be copied 16 bytes at a time. Triton knows that only of strides that are multiples of 16."""
    return plan.is_aligned(tensor.data) and tensor.channel_stride == 1 and not any(s % 16 for s in tensor.strides)


def forward_roles(plan: LaunchPlan, config: Config, x: Tokens) -> Roles | None:
    """The settings for `fusepass_mlp_fwd_sm90` or `fusepass_projections_fwd_sm90`, or None where neither applies."""
    if not (_takes(plan, config) and _is_in_vectors(plan, x)) or config.v_from == "tensor":
        return None
    return Roles(3, 3, pingpong=True) if config.out else Roles(4, 0)


def takes_gate(plan: LaunchPlan, config: Config, x: Tokens, value: Tokens | None) -> bool:
    """Whether `fusepass_gate_fwd_sm90` applies."""
    if not (value and _takes(plan, config) and config.hidden in (64, 128)):
        return False
    return _is_in_vectors(plan, x) and _is_in_vectors(plan, value)


def takes_gate_backward(call: BackwardCall) -> bool:
    """Whether `fusepass_gate_bwd_sm90` applies."""
    plan, config = call.plan, call.config
    if not (call.value and takes_gate(plan, config, call.x, call.value) and config.dim == config.hidden == 128):
        return False
    return call.value.data.meta.dtype == call.spec.working and _is_in_vectors(plan, as_tokens(call.incoming[0]))


def backward_roles(plan: LaunchPlan, config: Config) -> Roles | None:
    """The settings for `fusepass_mlp_bwd_sm90`. With 64 channels and one layer up, ptxas may serialise its products."""
    suits = config.v_from == "layer" or (config.v_from == "none" and config.dim == 128)
    return Roles(3, 3, pingpong=True) if _takes(plan, config) and suits else None


def projections_backward_roles(plan: LaunchPlan, config: Config, gradients: Sequence[Buffer]) -> Roles | None:
    """The same for `fusepass_projections_bwd_sm90`."""
    return Roles(4, 0) if _takes(plan, config) and all(map(plan.is_aligned, gradients)) else None
