"""Finds the kernels that NVIDIA's assembler may get wrong.

Hopper's matrix instruction reads shared memory through a descriptor: an address, plus a constant whose upper half
names the layout. Where operands of two layouts take turns at one address, ptxas 12.8 may drop the code that makes one
of the descriptors. The kernel then multiplies other memory, or crashes.
"""

from __future__ import annotations

import functools
import re
from typing import Any

WITHOUT_DESCRIPTORS = {"arch": "sm80"}  # launch options. Triton still assembles for the GPU at hand

_DESCRIPTOR = re.compile(r"(?:add\.s64|or\.b64)\s+%rd\d+, (%rd\d+), (-?\d{12,});")


@functools.lru_cache(maxsize=4096)
def is_at_risk(kernel: Any) -> bool:
    """Of a compiled kernel."""
    ptx = kernel.asm["ptx"]
    pairs = {(address, int(layout) >> 32) for address, layout in _DESCRIPTOR.findall(ptx)} if "wgmma" in ptx else set()
    return len(pairs) > len({address for address, _ in pairs})
