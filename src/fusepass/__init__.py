"""`torch.compile(model, backend="fusepass")`: hand-written Triton kernels for unmodified PyTorch code.

The public interface is the names below and those of `fusepass.ops`. Every other module is private.
"""

from fusepass import ops
from fusepass.backend import make_backend
from fusepass.backend.blocks import compile_blocks
from fusepass.backend.blocks.switches import register_block
from fusepass.patterns.custom import Expression, register_pattern
from fusepass.report import Report, Site, record
from fusepass.tools.explain import explain
from fusepass.tools.verify import Check, Verification, verify

__all__ = [
    "Check",
    "Expression",
    "Report",
    "Site",
    "Verification",
    "compile_blocks",
    "explain",
    "make_backend",
    "ops",
    "record",
    "register_block",
    "register_pattern",
    "verify",
]
