"""The kernels as plain functions. On CPU tensors they run in Triton's interpreter, which is only fit for tests."""

from fusepass.ops._attention_function import attention
from fusepass.ops._conv1d_function import conv1d
from fusepass.ops._trimul_function import trimul

__all__ = ["attention", "conv1d", "trimul"]
