"""Every launch configuration compiles for each supported chip, and fits its memory. No GPU is needed.

Every kernel goes down to a cubin for every chip, and every configuration as far as Triton's allocation of shared and
tensor memory. Under the oldest Triton only each kernel's heaviest configurations do, to that allocation.
`make chips` takes every configuration to a cubin under either, with its most demanding launch by every measure.
With `DEPTH=memory` it stops at the allocation.
"""

import dis
import importlib
import inspect
import os
import re
import sys

import pytest
import triton
from helpers import configurations
from helpers.cases.attention import kernel_and_arithmetic
from helpers.offline import SHARED_BYTES, alike, as_launched, compiled, launched_kernels, lowered, needs_of
from helpers.scenarios import SWEEPS

from fusepass.kernels.attention import config
from fusepass.patterns import FUSIONS

pytestmark = pytest.mark.slow

DEPTH = os.environ.get("FUSEPASS_TEST_CHIPS")
BRIEFLY = triton.__version__.startswith("3.6.") and not DEPTH
SHARES = 32 if DEPTH else 8  # of a sweep, so that the workers can spread it
TENSOR_CORES = {90: "wgmma", 100: r"tcgen05\.mma"}
NO_RULES = {
    "__repr__",
    "tables",
    "chooser",
    "__eq__",
    "__hash__",
    "Config",
    "StaticStep",
}  # functions and classes in those modules that choose nothing


def lines_of_functions(code):
    for inner in code.co_consts:
        if inspect.iscode(inner) and inner.co_name not in NO_RULES:
            if inner.co_flags & inspect.CO_OPTIMIZED:  # a function, and not the body of a class
                yield from (line for _, line in dis.findlinestarts(inner) if line and line != inner.co_firstlineno)
            yield from lines_of_functions(inner)


@pytest.mark.parametrize("pattern", FUSIONS)
def test_the_sweeps_reach_every_kernel_and_every_line_of_the_rules(pattern):
    rules = importlib.import_module(f"fusepass.kernels.{pattern}.config")
    unreached = {rules.__file__: set(lines_of_functions(compile(inspect.getsource(rules), "", "exec")))}

    def trace(frame, event, arg):
        if not (lines := unreached.get(frame.f_code.co_filename)):
            return None
        lines.discard(frame.f_lineno)
        return trace

    names, before = set(), sys.gettrace()
    for sweep, chip in ((sweep, chip) for chip in (90, 86) for sweep in SWEEPS if sweep.startswith(pattern)):
        sys.settrace(trace if any(unreached.values()) else before)
        try:
            names |= {launch.name for launch in configurations.record(sweep, chip)}
        finally:
            sys.settrace(before)
    assert names == launched_kernels(pattern)
    assert not {path: lines for path, lines in unreached.items() if lines}


def test_the_sweeps_reach_every_entry_of_attentions_tables():
    def entry(launch):
        C, warps, registers = launch.C, launch.options["num_warps"], launch.options["maxnreg"]
        return *kernel_and_arithmetic(launch), config.Tiles(C.block_q, C.block_k, warps, C.stages, registers, C.heads)

    rows = [*config._TABLE.items(), (("fwd", "half"), config._HALF_WITH_A_BIAS)]
    entries = {(*key, config.Tiles(*tiles)) for key, row in rows for tiles in row}
    launches = [launch for sweep in SWEEPS for launch in configurations.every_configuration(sweep, 90).values()]
    names = {f"fusepass_attention_{kernel}" for kernel, *_ in entries}
    assert entries <= {entry(launch) for launch in launches if launch.name in names}


def layouts(kernel):
    return re.sub(r'"cuda:\d+"', "", kernel.asm["ttgir"])


@pytest.mark.exhaustive
@pytest.mark.skipif(BRIEFLY, reason="left to the newest Triton, and to `make chips`")
@pytest.mark.parametrize(
    ("pattern", "name"), [(pattern, name) for pattern in FUSIONS for name in sorted(launched_kernels(pattern))]
)
def test_every_kernel_builds_a_cubin_that_needs_what_lowering_foretold(pattern, name):
    launches = {chip: configurations.first_launch(pattern, name, chip) for chip in SHARED_BYTES}
    kernels = {chip: compiled(launch, chip) for chip, launch in launches.items()}
    assert {chip: needs_of(kernel) for chip, kernel in kernels.items()} == lowered(launches)
    for chip, kernel in kernels.items():
        assert kernel.asm["cubin"] and needs_of(as_launched(launches[chip], chip)).fit(chip)
        other = kernels[alike(chip, kernel.asm["ttir"])]
        if (other.asm["ttir"], other.metadata.maxnreg) == (kernel.asm["ttir"], kernel.metadata.maxnreg):
            assert layouts(other) == layouts(kernel)
        if "tt.dot" in kernel.asm["ttir"]:
            newest = "arch" not in launches[chip].options and TENSOR_CORES.get(chip)
            assert re.search(newest or r"mma\.sync", kernel.asm["ptx"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("sweep", SWEEPS)
def test_every_configuration_fits(sweep, share):
    if DEPTH:
        choose = configurations.by_every_measure
    elif BRIEFLY:
        choose = configurations.heaviest_configurations
    else:
        choose = configurations.every_configuration
    chosen, misfits = {chip: choose(sweep, chip) for chip in SHARED_BYTES}, []
    keys = sorted(set().union(*chosen.values()))
    for key in keys[share::SHARES]:
        launches = {chip: chosen[chip][key] for chip in chosen if key in chosen[chip]}
        if DEPTH == "cubin":
            needs = {chip: needs_of(as_launched(launch, chip)) for chip, launch in launches.items()}
        else:
            needs = lowered(launches)
        misfits += [f"{key[0]} on sm_{chip}: {need}" for chip, need in needs.items() if not need.fit(chip)]
    assert keys and not misfits
