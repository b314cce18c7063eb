"""The Gluon kernels on each tested release of Triton, and the portable ones on any other."""

import re
import subprocess
import sys

import pytest
import torch
import triton
from helpers.offline import compiled, recording
from helpers.support import BF16, DEVICE, GLUON, check, forms

from fusepass import hardware, ops
from fusepass.backend import driver
from fusepass.kernels.runtime import hopper, launch_plan
from fusepass.kernels.runtime.machine_code import without_operand_copies

needs_gluon = pytest.mark.skipif(
    not hopper.is_tested_release(), reason="needs a release of Triton whose Gluon is tested"
)
NOTE = "the faster ones for Hopper need Triton 3.6 to 3.9, and this is 3.10.0"


@pytest.mark.parametrize(
    ("version", "runs"),
    [("3.5.1", False), ("3.6.0", True), ("3.7.1", True), ("3.8.0+git1a2b", True), ("3.9.0", True), ("3.10.0", False)],
)
def test_the_releases_that_get_them(monkeypatch, version, runs):
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert hopper.runs_on("cuda", 90) == runs and not hopper.runs_on("cuda", 100)
    assert (hardware.hopper_obstacle(torch.device("cuda", 0)) is None) == runs


def test_only_hopper_misses_anything(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.10.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(9, 0), (8, 0)][device.index])
    devices = map(torch.device, ("cuda:0", "cuda:1", "cpu"))
    assert list(map(hardware.hopper_obstacle, devices)) == [NOTE, None, None]


def test_the_report_says_that_a_newer_release_gets_the_portable_kernels(monkeypatch, launches):
    def model(x):
        return (x @ x.mT / 8).softmax(-1) @ x, *torch.var_mean(x, -1)

    monkeypatch.setattr(triton, "__version__", "3.10.0")
    if not GLUON:
        monkeypatch.setattr(driver, "hopper_obstacle", lambda device: hopper.untested_release_note())
    report = check(model, torch.randn((2, 8, 4096, 64) if GLUON else (2, 9, 16), dtype=BF16, device=DEVICE))
    details = {site.pattern: site.detail for site in report.fused}
    assert details["attention"] == f"Triton: plain (portable kernels only: {NOTE})" and NOTE not in details["var_mean"]
    assert "Triton: plain" in forms(report) and "fusepass_attention_fwd" in launches


def test_the_portable_kernels_need_nothing_of_gluon():
    """A later release may rename any of it."""
    code = """
import sys
import fusepass.kernels.attention.backward, fusepass.kernels.attention.forward
import fusepass.kernels.trimul.backward, fusepass.kernels.trimul.forward
ours = [module for name, module in sys.modules.items() if name.startswith("fusepass")]
print([module.__name__ for module in ours if {"gl", "gluon"} & vars(module).keys()])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_launch_says_whether_products_and_sums_may_fuse(monkeypatch):
    seen = []
    monkeypatch.setattr(
        launch_plan, "launch_through_triton", lambda *args, options: seen.append(options["enable_fp_fusion"])
    )
    x = torch.empty(2, 4, 9, 16, device=DEVICE)
    ops.var_mean(x, -1), ops.attention(x, x, x)
    assert seen == [True, False]


def test_only_the_matrix_instruction_goes_past_the_copies():
    def ptx(operand):
        copies = "mov.b32 %r2, %r1;\n// end inline asm\nmov.b32 %r3, %r2;\n// end inline asm\nmov.b32 %r5, %r4;\n"
        return f"{copies}wgmma.mma_async.sync.m64n8k16 {{%r2,%r9}}, {{{operand},%r5,%r30}}, %rd3, 0;\nst %r3;"

    assert without_operand_copies(ptx("%r3")) == ptx("%r1")


@needs_gluon
def test_only_our_gluon_kernels_have_their_ptx_edited(monkeypatch):
    from fusepass.kernels.runtime import machine_code, triton_compat

    monkeypatch.setattr(triton_compat, "_MAKE_PTX", lambda *args: "as made")
    monkeypatch.setattr(triton_compat, "_GLUON_KERNELS", {"ours"})
    monkeypatch.setattr(machine_code, "without_operand_copies", lambda ptx: "edited")
    made = [triton_compat._make_ptx(None, None, {"name": name}) for name in ("ours", "theirs")]
    assert made == ["edited", "as made"]


@needs_gluon
@pytest.mark.skipif(DEVICE == "cuda", reason="the GPU's own tests build them")
@pytest.mark.slow
def test_the_widest_forward_keeps_its_products_in_flight():
    """Short of registers, ptxas waits for each. Behind a branch that may diverge, it moves each address by R2UR."""
    with recording(90, gluon=True) as launches:
        ops.attention(*[torch.empty(4, 16, 4096, 128, dtype=BF16)] * 3)
    sass = compiled(*launches, 90).asm["sass"]
    products, waits, moves = (len(re.findall(name, sass)) for name in ("HGMMA", "WARPGROUP.DEPBAR", "R2UR"))
    assert 0 < 4 * waits <= products and moves < products
