"""Faults in the machine code, and which kernels are built without Hopper's descriptors.

`test_widths_gpu.py` shows that those are then right.
"""

from unittest import mock

import pytest
import torch
from helpers.cases.trimul import multiply
from helpers.offline import as_launched, compiled, needs_of, recording
from helpers.sass import overwritten_operands
from helpers.support import BF16, FP32

from fusepass.kernels.runtime.launch_plan import launch_through_triton
from fusepass.kernels.runtime.machine_code import WITHOUT_DESCRIPTORS, is_at_risk
from fusepass.ops import attention


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "value_dim", "dtype", "at_risk"), [(19, 16, FP32, True), (64, 64, BF16, False)])
def test_only_where_two_layouts_share_an_address(dim, value_dim, dtype, at_risk):
    with recording(90) as launches:
        attention(*(torch.empty(2, 77, width, dtype=dtype) for width in (dim, dim, value_dim)))
    (launch,) = launches
    assert is_at_risk(compiled(launch, 90)) == at_risk
    kernel = as_launched(launch, 90)
    assert ("wgmma" in kernel.asm["ptx"]) != at_risk and needs_of(kernel).fit(90)


@pytest.mark.parametrize(("second", "options"), [(0x40000040, {}), (0x20000020, WITHOUT_DESCRIPTORS)])
def test_the_launch_takes_the_other_build(second, options):
    ptx = "wgmma; " + " ".join(f"add.s64 %rd2, %rd1, {layout << 32};" for layout in (0x40000040, second))
    kernel = mock.MagicMock(__name__="kernel", **{"run.return_value.asm": {"ptx": ptx}})
    launch_through_triton(kernel, (1,), torch.device("cuda"), (), {})
    assert kernel.run.call_args == mock.call(grid=(1,), warmup=True, **options)
    kernel.run.return_value[1,].assert_called_once_with()


def test_a_product_of_two_parts_is_awaited_before_its_operand_is_replaced(tmp_path):
    with recording(90) as launches, torch.no_grad():
        multiply(FP32, "high", 128, 128, "last")
    launch = next(launch for launch in launches if launch.name == "fusepass_trimul_bmm_bwd")
    assert not overwritten_operands(compiled(launch, 90), tmp_path)
