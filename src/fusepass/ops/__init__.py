"""The kernels as plain functions. On CPU tensors they run in Triton's interpreter, which is only fit for tests."""

from fusepass.ops._attention_function import attention
from fusepass.ops._conv1d_function import conv1d
from fusepass.ops._mlp_function import mlp
from fusepass.ops._segments_function import fused_gate_add_, fused_modulate_, segment_index
from fusepass.ops._trimul_function import trimul
from fusepass.ops._var_mean_function import var_mean

__all__ = ["attention", "conv1d", "fused_gate_add_", "fused_modulate_", "mlp", "segment_index", "trimul", "var_mean"]
