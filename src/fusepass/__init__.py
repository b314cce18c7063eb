"""`torch.compile(model, backend="fusepass")`: hand-written Triton kernels for unmodified PyTorch code.

The public interface is the names below and those of `fusepass.ops`. Every other module is private.
"""

from fusepass import ops
from fusepass.backend import make_backend
from fusepass.explanation import explain
from fusepass.report import Report, Site, record

__all__ = ["Report", "Site", "explain", "make_backend", "ops", "record"]
