"""NVIDIA's compute-sanitizer finds no bad access and no race in any kernel, with the allocator's cache off."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_compile_targets import launched_kernels
from test_memory import PATTERNS

from fusepass.kernels import hopper, program

SANITIZER = shutil.which("compute-sanitizer")
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "0 hazards displayed (0 errors, 0 warnings)"}
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")]


def sanitized(tool, *arguments):
    command = [SANITIZER, "--tool", tool, "--padding", "256", "--print-limit", "5", sys.executable, *arguments]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parent, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("tool", CLEAN)
def test_every_kernel_is_clean(tool, pattern):
    output = sanitized(tool, "scenarios.py", pattern)
    gluon = hopper.runs_on("cuda", program.capability(torch.device("cuda")))
    assert CLEAN[tool] in output and f"launched: {' '.join(sorted(launched_kernels(pattern, gluon)))}\n" in output, output


def test_it_finds_a_read_of_one_element_too_many():
    code = "import torch, test_memory; test_memory.faulty_copy([torch.ones(5, device='cuda')], 6, 5).cpu()"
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


def test_it_finds_a_race(tmp_path):
    (tmp_path / "race.py").write_text(RACE)
    assert "Race reported" in sanitized("racecheck", tmp_path / "race.py")
