"""Which calls the Gluon kernel takes, and how. The numbers were measured on an H100."""

from dataclasses import dataclass

from fusepass.kernels.constants import Constant
from fusepass.kernels.mlp.config import Config
from fusepass.kernels.mlp.tokens import Tokens
from fusepass.kernels.runtime.launch_plan import LaunchPlan

TOKENS = 64  # in a consumer's tile


@dataclass(eq=False, repr=False)
class Roles(Constant):
    """The consumers, and the pipelines that feed them the weights."""

    consumers: int
    chunk: int  # hidden channels in a stage
    up_stages: int
    down_stages: int
    pins: bool = True

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, "maxnreg": {2: 168, 3: 128}[self.consumers], "launch_pdl": True}


def _is_in_vectors(plan: LaunchPlan, tensor: Tokens) -> bool:
    """Whether its rows can be copied 16 bytes at a time. Triton knows that only of strides that are multiples of 16."""
    return plan.is_aligned(tensor.data) and tensor.channel_stride == 1 and not any(s % 16 for s in tensor.strides)


def roles(plan: LaunchPlan, config: Config, x: Tokens, value: Tokens | None) -> Roles | None:
    """The settings for `fusepass_mlp_fwd_sm90`, or None where it does not apply."""
    if not (plan.hopper and config.parts == 1 and config.dim == config.out in (64, 128) and _is_in_vectors(plan, x)):
        return None
    if value and not (config.hidden in (64, 128) and _is_in_vectors(plan, value)):
        return None
    return Roles(2, 64, 2 if value else 3, 2)
