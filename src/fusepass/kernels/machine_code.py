"""Finds the kernels that NVIDIA's assembler has got wrong.

Hopper's matrix instruction reads shared memory through a descriptor: an address, plus a constant for the layout.
Where two operands take turns at one address in different layouts, ptxas 12.8 may drop the code that makes one of the
descriptors. The kernel then multiplies whatever a register happens to point at.
"""

from __future__ import annotations

import functools
import re
from typing import Any

WITHOUT_DESCRIPTORS = {"arch": "sm80"}  # launch options. Triton still assembles for the GPU at hand

_DESCRIPTOR = re.compile(r"(?:add\.s64|or\.b64)\s+%rd\d+, (%rd\d+), (-?\d{12,});")
_INSTRUCTION = re.compile(r"\t(?:@\S+ )?([A-Z][\w.]*) (?:P\w, )?(?:UR(\d+),)?([^;]*);")


@functools.lru_cache(maxsize=4096)
def is_miscompiled(kernel: Any) -> bool:
    """Of a compiled kernel. Disassembling takes a third of a second, so the PTX is asked first."""
    return shares_an_address(kernel.asm["ptx"]) and bool(unset_registers(kernel.asm["sass"]))


def shares_an_address(ptx: str) -> bool:
    """Whether descriptors of two layouts start at one address."""
    pairs = {(address, int(layout) >> 16) for address, layout in _DESCRIPTOR.findall(ptx)} if "wgmma" in ptx else set()
    return len(pairs) > len({address for address, _ in pairs})


def unset_registers(sass: str) -> set[int]:
    """The uniform registers that are read before any instruction has written them."""
    written: set[int] = set()
    unset: set[int] = set()
    for name, target, sources in _INSTRUCTION.findall(sass):
        for prefix, number in re.findall(r"(gdesc\[)?UR(\d+)", sources):
            unset |= ({int(number) + 2, int(number) + 3} if prefix else {int(number)}) - written
        if target:
            written |= {int(target), int(target) + (".64" in name or ".WIDE" in name)}
    return unset
