"""Reads and edits a kernel's PTX, where NVIDIA's assembler would make Hopper's matrix instruction wrong or slow."""

import functools
import re
from typing import Any

WITHOUT_DESCRIPTORS = {"arch": "sm80"}  # launch options that avoid the fault. The code is still for this GPU

_DESCRIPTOR = re.compile(r"(?:add\.s64|or\.b64)\s+%rd\d+, (%rd\d+), (-?\d{12,});")
_COPY = re.compile(r"mov\.b32 (%r\d+), (%r\d+);\s+// end inline asm")
_LEFT_OPERAND = re.compile(r"(wgmma\.mma_async\S+ \{[^}]*\}, )\{([^}]*)\}")


@functools.lru_cache(maxsize=4096)
def is_at_risk(kernel: Any) -> bool:
    """Whether ptxas may get this compiled kernel wrong.

    The instruction reads shared memory through a descriptor: an address, plus a constant whose upper half names the
    layout. Where operands of two layouts take turns at one address, ptxas 12.8 may drop the code that makes one of the
    descriptors. The kernel then multiplies other memory, or crashes.
    """
    ptx = kernel.asm["ptx"]
    pairs = {(address, int(layout) >> 32) for address, layout in _DESCRIPTOR.findall(ptx)} if "wgmma" in ptx else set()
    return len(pairs) > len({address for address, _ in pairs})


def without_operand_copies(ptx: str) -> str:
    """`ptx`, with each matrix instruction reading its left operand's own registers, and not Triton's copies of them.

    The copies protect a pipelined loop, which loads the next operand while a product still reads the last. This is
    only for kernels that await a product before they replace its operand, as all our Gluon kernels do.
    """
    sources = dict(_COPY.findall(ptx))

    def source(register: str) -> str:
        return source(sources[register]) if register in sources else register

    return _LEFT_OPERAND.sub(lambda found: found[1] + "{" + ",".join(map(source, found[2].split(","))) + "}", ptx)
