"""NVIDIA's compute-sanitizer finds no bad access and no race in any kernel, with the allocator's cache off."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.offline import launched_kernels
from helpers.paths import with_helpers
from helpers.support import GLUON

from fusepass import kernels
from fusepass.patterns import FUSIONS

SANITIZER = shutil.which("compute-sanitizer")
needs_it = pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")


def sanitized(tool, *arguments):
    # From 3.8 on, Triton probes the driver with a call that may fail. It raises on any failure that matters.
    options = "--tool", tool, "--padding", "256", "--print-limit", "200", "--report-api-errors", "no"
    command = [SANITIZER, *options, sys.executable, *arguments]
    environment = with_helpers() | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def dispatch_lines():
    """Where Triton puts its own code that starts and ends the warps: at a kernel's `def`, and at its last statement.

    That is `warp_specialize`, or a compile-time `if` around it.
    """
    places = set()
    for path in Path(kernels.__file__).parent.glob("*/hopper/**/*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and "gl.warp_specialize(" in ast.unparse(node.body[-1]):
                places |= {f"{path.name}:{node.lineno}", f"{path.name}:{node.body[-1].lineno}"}
    return places


def races(output):
    """The reports, less those that lie wholly in that code: racecheck does not follow its barrier."""
    reports, excused = output.split("Race reported between")[1:], dispatch_lines()
    assert f"({len(reports)} errors, 0 warnings)" in output.replace("(1 error,", "(1 errors,"), output
    accesses = (re.findall(r"access at .*?([^/\s]+)(?: \[\d+ hazards?\])?$", report, re.M) for report in reports)
    return [report for report, places in zip(reports, accesses, strict=True) if not (places and set(places) <= excused)]


@pytest.mark.gpu
@needs_it
@pytest.mark.parametrize("pattern", FUSIONS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_every_kernel_is_clean(tool, pattern):
    output = sanitized(tool, "-m", "helpers.scenarios", pattern)
    assert "ERROR SUMMARY: 0 errors" in output if tool == "memcheck" else not races(output), output
    assert f"launched: {' '.join(sorted(launched_kernels(pattern, GLUON)))}\n" in output, output


def test_a_race_is_excused_only_if_all_its_accesses_are_in_tritons_dispatch():
    def output(*places):
        lines = [f"Write access at kernel+0x40 in {place} [4 hazards]\n" for place in places]
        return f"Error: Race reported between {'and '.join(lines)}SUMMARY: 1 hazard displayed (1 error, 0 warnings)"

    first, second, *_ = sorted(dispatch_lines())
    assert not races(output(first, second)) and races(output(first, second, "pipelines.py:1")) and races(output())


@pytest.mark.gpu
@needs_it
def test_it_finds_a_read_of_one_element_too_many():
    code = "import torch, helpers.memory; helpers.memory.faulty_copy([torch.ones(5, device='cuda')], 6, 5).cpu()"
    assert "Invalid __global__ read" in sanitized("memcheck", "-c", code)


RACE = """
import torch, triton, triton.language as tl

@triton.jit
def race(x):
    at = tl.arange(0, 128)
    code: tl.constexpr = "{ .shared .b32 cell; st.volatile.shared.b32 [cell], $1; mov.b32 $0, 0; }"
    tl.store(x + at, tl.inline_asm_elementwise(code, "=r,r", [at], tl.int32, False, 1))

race[(1,)](torch.empty(128, dtype=torch.int32, device="cuda"))
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@needs_it
def test_it_finds_a_race(tmp_path):
    (tmp_path / "race.py").write_text(RACE)
    assert races(sanitized("racecheck", tmp_path / "race.py"))
