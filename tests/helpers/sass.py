"""Reads a kernel's machine code for a fault that shows on a GPU only by timing."""

import re
import subprocess

import triton

_NO_RESULT = re.compile(r"ST|RED|BR[AX]|WARPSYNC|BAR|LDGSTS|CCTL|NANOSLEEP|RET")


def _instructions(kernel, folder):
    """Also the place of each label."""
    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    instructions, labels = [], {}
    for line in subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, path], text=True).splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
            instructions.append(instruction[1])
    return instructions, labels


def _written(instruction):
    found = re.match(r"(?:@\S+ )?(\S+) (?:P\w+, )?R(\d+)\b", instruction)
    if not found or _NO_RESULT.match(found[1]):
        return set()
    count = 4 if re.search(r"\.128|LDSM.*\.4", found[1]) else 2 if re.search(r"\.64|WIDE|LDSM.*\.2", found[1]) else 1
    return set(range(int(found[2]), int(found[2]) + count))


def _until_awaited(start, instructions, labels):
    """The instructions that can run while the matrix instruction at `start` does. A wait leaves so many groups on."""
    pending, seen = [(start, -1)], set()
    while pending:
        at, later_groups = state = pending.pop()
        if state in seen or at == len(instructions) or later_groups > 8:
            continue
        seen.add(state)
        text = instructions[at]
        if (wait := re.search(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", text)) and later_groups >= int(wait[1]):
            continue
        if "HGMMA" in text:
            later_groups += "gsb0" in text
        else:
            yield text
        if branch := re.search(r"BRA.*`\((.*)\)", text):
            pending.append((labels[branch[1]], later_groups))
        if not text.startswith(("BRA `", "EXIT")):
            pending.append((at + 1, later_groups))


def overwritten_operands(kernel, folder):
    """Hopper's matrix instructions whose left operand's registers may be written while they still read them."""
    instructions, labels = _instructions(kernel, folder)
    found = []
    for at, text in enumerate(instructions):
        if product := re.match(r"HGMMA\S* R\d+, R(\d+),", text):
            operand = set(range(int(product[1]), int(product[1]) + 4))
            found += [text] * any(_written(other) & operand for other in _until_awaited(at, instructions, labels))
    return found
