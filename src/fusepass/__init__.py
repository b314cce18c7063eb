"""`torch.compile(model, backend="fusepass")`: hand-written Triton kernels for unmodified PyTorch code.

The public interface is the names below and those of `fusepass.ops`. Every other module is private.
"""

from fusepass import ops
from fusepass.backend import make_backend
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
    "explain",
    "make_backend",
    "ops",
    "record",
    "register_pattern",
    "verify",
]
